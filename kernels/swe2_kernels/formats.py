"""The constants and the storage of the two formats, which every backend shares."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FORMATS = ("nvfp4", "fp8")
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

E2M1_MAX = 6.0
E4M3_MAX = 448.0
NVFP4_BLOCK = 16
NVFP4_MIN_AMAX = 1e-8
FP8_BLOCK = 128
FP8_MIN_AMAX = 1e-4


class Storage(NamedTuple):
    """The shape and dtype of one of a packed weight's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def storage(shape: Sequence[int], format: str) -> tuple[Storage, Storage]:
    """How the codes and the block scales of an `(experts, out, in)` weight are stored."""
    experts, rows, columns = shape
    if format == "nvfp4":
        return (
            Storage((experts, rows, columns // 2), torch.uint8),
            Storage((experts, rows, columns // NVFP4_BLOCK), torch.float8_e4m3fn),
        )
    return (
        Storage((experts, rows, columns), torch.float8_e4m3fn),
        Storage((experts, -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)), torch.float32),
    )


def nvfp4_global_scale(amax: Tensor) -> Tensor:
    """`2688 / amax`, which takes an expert's largest weight to the largest code under the largest scale."""
    # vLLM divides a Python number by a tensor, which torch rounds twice, like this. A true division can differ in the
    # last bit, and that moves weights that lie on a tie.
    return amax.float().clamp_min(NVFP4_MIN_AMAX).reciprocal() * (E2M1_MAX * E4M3_MAX)
