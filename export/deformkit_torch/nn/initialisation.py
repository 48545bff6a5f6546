"""How new layers start out."""

from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def zeroed(layer: Layer) -> Layer:
    """For a layer that predicts offsets, so that training starts from the regular grid."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def projection(channels: int, bias: bool = True) -> nn.Linear:
    layer = zeroed(nn.Linear(channels, channels, bias))
    nn.init.xavier_uniform_(layer.weight)
    return layer
