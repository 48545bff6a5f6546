"""The modules without parameters, which only move data."""

from torch import Tensor, nn

from deformkit.core.errors import InputError
from deformkit_torch import ops


class TINShift(nn.Module):
    """mmcv's TINShift. See `ops.tin_shift`."""

    def forward(self, input: Tensor, shift: Tensor) -> Tensor:
        return ops.tin_shift(input, shift)


class PSAMask(nn.Module):
    """mmcv's PSAMask. See `ops.psa_mask`."""

    def __init__(self, psa_type: str, mask_size: ops.Pair) -> None:
        super().__init__()
        if psa_type not in ops.PSA_MODES:
            raise InputError(f"PSAMask: psa_type must be 'collect' or 'distribute', but got {psa_type!r}")
        self.psa_type = psa_type
        self.mask_size = mask_size

    def forward(self, input: Tensor) -> Tensor:
        return ops.psa_mask(input, self.psa_type, self.mask_size)

    def extra_repr(self) -> str:
        return f"{self.psa_type!r}, mask_size={self.mask_size}"
