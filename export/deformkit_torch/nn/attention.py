"""Multi-scale deformable attention, as Deformable DETR and DCNv4's repository define it."""

import math

import torch
from torch import Tensor, nn

from deformkit.core.errors import InputError
from deformkit_torch import ops
from deformkit_torch.nn.initialisation import projection, zeroed


class MSDeformAttn(nn.Module):
    """Deformable DETR's attention. The kernel forms the locations and the softmax, in fp32 in any model."""

    def __init__(self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4) -> None:
        super().__init__()
        if n_heads < 1 or d_model % n_heads:
            raise InputError(f"{type(self).__name__}: n_heads ({n_heads}) must divide d_model ({d_model})")
        self.d_model, self.n_levels, self.n_heads, self.n_points = d_model, n_levels, n_heads, n_points
        self.sampling_offsets = nn.Linear(d_model, n_heads * n_levels * n_points * 2)
        self.attention_weights = nn.Linear(d_model, n_heads * n_levels * n_points)
        self.value_proj = projection(d_model)
        self.output_proj = projection(d_model)
        self._reset_parameters()

    @torch.no_grad()
    def _reset_parameters(self) -> None:
        """Each head starts out looking in its own direction, with point p at p + 1 pixels.

        Detectors call this by name, after their own initialisation has overwritten every matrix.
        """
        zeroed(self.attention_weights)
        angles = torch.arange(self.n_heads) * (math.tau / self.n_heads)
        directions = nn.functional.normalize(torch.stack([angles.cos(), angles.sin()], 1), p=math.inf)
        starts = directions.view(-1, 1, 1, 2) * torch.arange(1, self.n_points + 1).view(-1, 1)
        zeroed(self.sampling_offsets).bias.copy_(starts.expand(-1, self.n_levels, -1, -1).flatten())

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: ops.Table,
        input_level_start_index: ops.Table,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """query [N, Q, E] attends to input_flatten [N, S, E], which gives [N, Q, E].

        reference_points [N, Q, L or 1, 2 or 4] holds points (x, y) or boxes (x, y, w, h), from 0 to 1.
        input_spatial_shapes [L, 2] holds each level's (H, W). input_padding_mask [N, S] is True on padding.
        """
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask.unsqueeze(2), 0.0)
        value = value.reshape(*value.shape[:2], self.n_heads, self.d_model // self.n_heads)

        batch, queries, _ = query.shape
        points = (batch, queries, self.n_heads, self.n_levels * self.n_points)
        if reference_points.dtype != value.dtype:
            reference_points = reference_points.to(torch.promote_types(value.dtype, torch.float32))
        attended = ops.ms_deform_attn(
            value,
            input_spatial_shapes,
            input_level_start_index,
            self.sampling_offsets(query).reshape(*points, 2),
            self.attention_weights(query).reshape(*points),
            points_per_level=self.n_points,
            reference_points=reference_points.expand(batch, queries, *reference_points.shape[2:]),
            softmax=True,
        )
        return self.output_proj(attended)


class FlashDeformAttn(MSDeformAttn):
    """The same attention and parameters, under the name that DCNv4's repository gives it.

    Upstream's module rounds the sampling locations to fp16, even in an fp32 model. This one does not.
    """
