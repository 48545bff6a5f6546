"""Time whole fp16 models in torch, on our kernels and on the peers', and print a Markdown table of milliseconds.

Each side takes its best memory format, and each peer its best launch shape for each layer. The weights are random.
"""

import argparse
import copy
import re
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deformkit_torch.common.calling import tensors_in
from deformkit_torch.nn import DCNv4, ModulatedDeformConv2dPack, MSDeformAttn
from networks import flash_intern_image, resnet50_dcn, seeded
from peer_kernels import Peer, Peers
from timing import gpu_microseconds
from workloads import DETR_LEVELS, Workload

OFFSET_LAYERS = ("conv_offset", "offset_mask", "sampling_offsets")
CALLS = 3  # in a row, so that the host can run ahead as it would in a loop


def folded_resnet50_dcn() -> nn.Module:
    """The biases of its deformable convolutions stand for a folded batch normalisation."""
    model = resnet50_dcn(ModulatedDeformConv2dPack)
    for block in (*model.layer2, *model.layer3, *model.layer4):
        block.bn2 = nn.Identity()
    return model


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.norm1, self.norm2 = MSDeformAttn(), nn.LayerNorm(256), nn.LayerNorm(256)
        self.mlp = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))

    def forward(self, x: Tensor, embedding: Tensor, centres: Tensor, *tables: Tensor) -> Tensor:
        x = self.norm1(x + self.attention(x + embedding, centres, x, *tables))
        return self.norm2(x + self.mlp(x))


class Encoder(nn.Module):
    """Deformable DETR's six layers, on tokens [1, S, 256]."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(6))
        grids = [torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in size)) for size in DETR_LEVELS]
        self.centres = nn.Buffer(torch.cat(grids).flip(1)[None, :, None].repeat(1, 1, len(grids), 1))
        self.embedding = nn.Buffer(torch.randn(self.centres.shape[1], 256))
        self.shapes = nn.Buffer(torch.tensor(DETR_LEVELS))
        self.starts = nn.Buffer(self.shapes.prod(1).cumsum(0) - self.shapes.prod(1))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, self.embedding, self.centres, self.shapes, self.starts)
        return x


class Case(NamedTuple):
    name: str
    factory: Callable[[], nn.Module]
    shape: tuple[int, ...]
    peers: tuple[str, ...]
    layouts: tuple[torch.memory_format, ...] = (torch.channels_last,)


CASES = [
    Case(
        "ResNet-50-DCN, 800x1344",
        partial(seeded, folded_resnet50_dcn),
        (1, 3, 800, 1344),
        ("mmcv",),
        (torch.channels_last, torch.contiguous_format),
    ),
    Case("FlashInternImage-T, 224x224, batch 64", flash_intern_image, (64, 3, 224, 224), ("DCNv4",)),
    Case("FlashInternImage-T, 800x1344", flash_intern_image, (1, 3, 800, 1344), ("DCNv4",)),
    Case(
        "Deformable DETR encoder, 800x1333",
        partial(seeded, Encoder),
        (1, sum(h * w for h, w in DETR_LEVELS), 256),
        ("deformops", "FlashDeformAttn"),
        (torch.contiguous_format,),
    ),
]


def spread_offsets(model: nn.Module, x: Tensor) -> None:
    """Stands in for training: each offset gets a constant part and a part that varies, of about a pixel each."""

    def rescale(layer: Any, inputs: tuple[Tensor]) -> None:
        layer.weight /= layer.forward(*inputs).float().std()
        layer.bias += torch.randn_like(layer.bias)

    layers = [layer for name, layer in model.named_modules() if name.endswith(OFFSET_LAYERS)]
    hooks = [layer.register_forward_pre_hook(rescale) for layer in layers]
    model(x)
    for hook in hooks:
        hook.remove()


class PeerLayers:
    """The forward passes of our modules as upstream has them, on one peer's kernel."""

    def __init__(self, peers: Peers, name: str) -> None:
        self._peers, self._name = peers, name
        self._best: dict[tuple[torch.Size, ...], Peer] = {}

    def swap_into(self, model: nn.Module) -> nn.Module:
        forwards: dict[type, Callable[..., Tensor]] = {
            ModulatedDeformConv2dPack: self._convolve,
            DCNv4: self._mix,
            MSDeformAttn: self._attend,
        }
        for layer in model.modules():
            if type(layer) in forwards:
                layer.forward = partial(forwards[type(layer)], layer)
            if isinstance(layer, ModulatedDeformConv2dPack):
                layer.weight.data = layer.weight.contiguous()
        assert any("forward" in vars(layer) for layer in model.modules()), "the model has no layer for a peer"
        return model

    def _run(self, op_type: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        key = inputs[0].shape, inputs[1].shape
        if key not in self._best:
            offered = self._peers.of(Workload("", op_type, lambda _: [], attributes), list(inputs))
            variants = [peer for peer in offered if peer.name == self._name]
            if self._name == "deformops":  # it can take the softmax into its kernel, as the other two do
                variants = [peer._replace(call=partial(peer.call, softmax=True)) for peer in variants]
            sets = [variants[0].prepare(*inputs)] * CALLS
            # Some of DCNv4's launch shapes sample the wrong image of a batch. Its first one never does.
            right = variants[0].call(*sets[0]).float()
            variants = [
                peer for peer in variants if torch.dist(peer.call(*sets[0]).float(), right) < right.norm() / 500
            ]
            self._best[key] = min(variants, key=lambda peer: gpu_microseconds(peer.call, sets))
        peer = self._best[key]
        return peer.call(*peer.prepare(*inputs))

    def _convolve(self, layer: ModulatedDeformConv2dPack, x: Tensor) -> Tensor:
        offset, logits = layer.conv_offset(x).split([18, 9], 1)
        assert layer.bias is not None
        inputs = x, offset, layer.weight, layer.bias, logits.sigmoid()
        return self._run("DeformConv2d", *inputs, stride=layer.stride, padding=layer.padding)

    def _mix(self, layer: DCNv4, tokens: Tensor, shape: tuple[int, int]) -> Tensor:
        x = tokens.unflatten(1, shape)
        sampled = self._run("DCNv4", layer.value_proj(x), layer.offset_mask(x), groups=layer.group, stride=(1, 1))
        return layer.output_proj(sampled.view_as(tokens))

    def _attend(self, layer: MSDeformAttn, query: Tensor, centres: Tensor, x: Tensor, *tables: Tensor) -> Tensor:
        value = layer.value_proj(x).unflatten(2, (layer.n_heads, -1))
        logits = layer.attention_weights(query).unflatten(2, (layer.n_heads, -1))
        offsets = layer.sampling_offsets(query).unflatten(2, (layer.n_heads, layer.n_levels, -1, 2))
        locations = centres[:, :, None, :, None] + offsets / tables[0].flip(1)[:, None]
        if self._name == "FlashDeformAttn":
            sampled = self._run("FlashDeformAttn", value, *tables, torch.cat([locations.flatten(3), logits], 3))
        else:
            sampled = self._run("MSDeformAttn", value, *tables, locations.flatten(3, 4), logits)
        return layer.output_proj(sampled.view_as(query))


class Result(NamedTuple):
    side: str
    eager: float
    graph: float
    output: Tensor


def run(side: str, model: nn.Module, x: Tensor) -> Result:
    output = tensors_in(model(x))[-1].float()
    eager, graph = (gpu_microseconds(model, [[x]] * CALLS, capture) / 1000 for capture in (False, True))
    return Result(side, eager, graph, output)


def measure(case: Case, peers: Peers) -> list[list[str]]:
    """A row for eager mode and one for a CUDA graph."""
    model, x = case.factory().half().cuda(), torch.randn(case.shape).half().cuda()
    spread_offsets(model, x)
    ours, theirs = [], []
    for layout in case.layouts:
        model.to(memory_format=layout)  # type: ignore[call-overload]
        x = x.contiguous(memory_format=layout)
        suffix = "" if len(case.layouts) == 1 else ", NHWC" if layout == torch.channels_last else ", NCHW"
        ours.append(run(suffix, model, x))
        theirs += [
            run(name + suffix, PeerLayers(peers, name).swap_into(copy.deepcopy(model)), x) for name in case.peers
        ]
    rows = []
    for mode in ("eager", "graph"):
        our, their = (min(results, key=attrgetter(mode)) for results in (ours, theirs))
        our_time, their_time = getattr(our, mode), getattr(their, mode)
        difference = torch.dist(our.output, their.output) / their.output.norm()
        times = f"{our_time:.2f}{our.side}", f"{their_time:.2f}, {their.side}", f"{their_time / our_time:.2f}"
        rows.append([case.name, mode, *times, f"{difference:.1e}"])
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder of the peers' compiled kernels")
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    options = parser.parse_args()
    peers = Peers(options.peers)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| model | mode | deformkit | fastest peer | ratio | outputs' relative difference |",
        "| --- " * 6 + "|",
        sep="\n",
    )
    for case in CASES:
        if re.search(options.only, case.name):
            for row in measure(case, peers):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
