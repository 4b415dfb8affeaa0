"""A stack of expert matrices in a low-precision format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from swe2_kernels import checks, codec
from swe2_kernels.formats import Storage, storage


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """An `(experts, out, in)` weight, as `quantize` packs it.

    Building one checks shapes and dtypes, and neither copies nor reads the tensors. So an engine can keep them as its
    own parameters, overwrite them in place, and wrap them again on each call.

    Args:
        format: `"nvfp4"` or `"fp8"`.
        data: The codes. NVFP4: uint8 `(experts, out, in / 2)`, low nibble first. FP8: e4m3 `(experts, out, in)`.
        scales: NVFP4: e4m3 `(experts, out, in / 16)`. FP8: float32 `(experts, ceil(out / 128), ceil(in / 128))`.
        global_scale: NVFP4: float32 `(experts,)`, which the scales are divided by. FP8: None.
        dtype: What `dequantize` returns by default: the dtype of the weight that was packed.
    """

    format: str
    data: Tensor
    scales: Tensor
    global_scale: Tensor | None = None
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        checks.check_format(self.format)
        checks.check_float("dtype", self.dtype)
        checks.check_packable(self.shape, self.format)
        data, scales = storage(self.shape, self.format)
        device = self.data.device
        checks.check_stored("data", self.data, data, device)
        checks.check_stored("scales", self.scales, scales, device)
        if self.format == "nvfp4":
            checks.check_stored("global_scale", self.global_scale, Storage(data.shape[:1], torch.float32), device)
        elif self.global_scale is not None:
            raise ValueError("global_scale was given for fp8, which has block scales only. Leave it out.")

    @property
    def shape(self) -> torch.Size:
        """The shape of the weight that was packed."""
        shape = self.data.shape
        if self.format == "nvfp4" and len(shape) == 3:
            return torch.Size((shape[0], shape[1], 2 * shape[2]))
        return shape

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and all scales take."""
        return sum(tensor.nbytes for tensor in (self.data, self.scales, self.global_scale) if tensor is not None)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values that the codes stand for, computed in float32 and then rounded to `dtype`."""
        weight = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.data.device)
        # One expert at a time, so that the float32 temporaries stay small.
        for expert in range(len(weight)):
            weight[expert] = dequantize_expert(self, expert)
        return weight


def dequantize_expert(weight: PackedWeight, expert: int) -> Tensor:
    """One expert's matrix, in float32."""
    data, scales = weight.data[expert].detach(), weight.scales[expert].detach()
    if weight.global_scale is None:
        return codec.decode_fp8(data, scales)
    return codec.decode_nvfp4(data, scales, weight.global_scale[expert].detach())
