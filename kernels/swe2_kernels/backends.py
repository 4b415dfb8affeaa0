"""Which implementation runs on which device."""

import functools
import importlib.util
from typing import Protocol

import torch
from torch import Tensor

from swe2_kernels import reference
from swe2_kernels.cpu import backend as cpu_backend
from swe2_kernels.cpu import build
from swe2_kernels.packed import PackedWeight
from swe2_kernels.routing import Routing

MIN_COMPUTE_CAPABILITY = (8, 0)


class Backend(Protocol):
    """A module of kernels. Its inputs are checked and contiguous, and `global_scale` is None for FP8."""

    def expert_amax(self, weight: Tensor) -> Tensor:
        """Each expert's largest magnitude, in float32; not finite if one of its weights isn't."""

    def quantize(self, weight: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """The codes and the block scales. An FP8 scale is not finite if a weight in its block isn't."""

    def fake_quantize(self, weight: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """The rounded weight and the block scales."""

    def fused_moe(self, hidden: Tensor, routing: Routing, gate_up: PackedWeight, down: PackedWeight) -> Tensor:
        """The experts' weighted sum, for at least one token and one choice."""


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        return _gpu_backend(device)
    if device.type != "cpu":
        raise RuntimeError(
            f"swe2_kernels got a tensor on {device}; it runs on CPUs and NVIDIA GPUs. Move the tensor to one of those."
        )
    if build.library() is None:
        return reference
    return cpu_backend


@functools.cache
def _gpu_backend(device: torch.device) -> Backend:
    if torch.version.hip:
        raise RuntimeError("swe2_kernels found an AMD GPU; its GPU kernels need an NVIDIA one. Use that, or the CPU.")
    capability = torch.cuda.get_device_capability(device)
    if capability < MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(
            f"{device} has compute capability {capability[0]}.{capability[1]}; swe2_kernels needs 8.0 (Ampere) or "
            "later. Use a newer GPU, or leave the experts unquantized."
        )
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("Triton is not installed, and swe2_kernels needs it on a GPU: pip install 'triton>=3.6'.")
    from swe2_kernels.gpu import backend

    return backend
