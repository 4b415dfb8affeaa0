"""Hand tensors to the C kernels."""

import ctypes

import torch
from torch import Tensor

from swe2_kernels.cpu import build
from swe2_kernels.formats import FLOAT_DTYPES, storage
from swe2_kernels.packed import PackedWeight
from swe2_kernels.routing import Routing


def expert_amax(weight: Tensor) -> Tensor:
    amax = torch.empty(len(weight), dtype=torch.float32, device=weight.device)
    _call("swe2_expert_amax", weight, FLOAT_DTYPES.index(weight.dtype), *weight.shape, amax)
    return amax


def quantize(weight: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    data, scales = (part.empty(weight.device) for part in storage(weight.shape, format))
    _call("swe2_round", weight, FLOAT_DTYPES.index(weight.dtype), *weight.shape, global_scale, scales, data, None)
    return data, scales


def fake_quantize(weight: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty_like(weight), storage(weight.shape, format)[1].empty(weight.device)
    _call("swe2_round", weight, FLOAT_DTYPES.index(weight.dtype), *weight.shape, global_scale, scales, None, values)
    return values, scales


def fused_moe(hidden: Tensor, routing: Routing, gate_up: PackedWeight, down: PackedWeight) -> Tensor:
    output = torch.zeros_like(hidden, dtype=torch.float32)
    choices = (routing.local_ids().long(), routing.weights.float(), *routing.ids.shape)
    weights = (gate_up.data, gate_up.scales, gate_up.global_scale, down.data, down.scales, down.global_scale)
    _call("swe2_moe", hidden.float(), *choices, *weights, *down.shape, output)
    return output.to(hidden.dtype)


def _call(name: str, *arguments: Tensor | int | None) -> None:
    """Every kernel takes pointers and 64-bit integers, then a thread count, and returns 1 if it ran out of memory."""
    if getattr(build.library(), name)(*map(_to_c, (*arguments, torch.get_num_threads()))):
        raise MemoryError(f"{name} could not allocate its work space. Pass fewer tokens at a time.")


def _to_c(argument: Tensor | int | None) -> ctypes.c_void_p | ctypes.c_int64:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())
