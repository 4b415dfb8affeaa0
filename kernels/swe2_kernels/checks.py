"""What the public functions refuse, and how they say so."""

from collections.abc import Sequence

import torch
from torch import Tensor

from swe2_kernels.formats import FLOAT_DTYPES, FORMATS, NVFP4_BLOCK, Storage

INDEX_DTYPES = (torch.int32, torch.int64)


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"Unknown format {format!r}: use 'nvfp4' or 'fp8'.")


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} is {dtype}; expected float32, bfloat16 or float16. Cast it to the engine's dtype.")


def check_packable(shape: Sequence[int], format: str) -> None:
    if len(shape) != 3 or 0 in shape:
        raise ValueError(
            f"Can't pack a weight of shape {tuple(shape)}: expected (experts, out, in), none of them 0. "
            "Pass a single matrix as weight[None]."
        )
    if shape[2] % NVFP4_BLOCK:
        raise ValueError(
            f"Can't pack a weight of shape {tuple(shape)} as {format}: its last dimension is {shape[2]}, and must be "
            f"a multiple of {NVFP4_BLOCK}. Pad it with zeros or, if it is a shard, use fewer tensor-parallel ranks."
        )


def check_stored(name: str, tensor: Tensor | None, expected: Storage, device: torch.device) -> None:
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (*expected, device):
        found = "None" if tensor is None else f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(
            f"{name} is {found}; expected {expected.dtype} of shape {expected.shape} on {device}. "
            "Pass the tensors as quantize() made them."
        )
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}; expected a dense tensor. Call .contiguous() on it.")


def check_finite(amax: Tensor) -> None:
    """Refuse a weight, given anything of shape `(experts, ...)` that is finite exactly where the weight is."""
    if experts := _flagged_experts(~amax.isfinite()):
        raise ValueError(
            f"The weight has NaN or infinite values in experts {experts}; only finite weights can be quantized. "
            "Check the checkpoint, or whether training has diverged."
        )


def check_shared_amax(amax: Tensor, own: Tensor) -> None:
    if amax.shape != own.shape or amax.device != own.device:
        raise ValueError(
            f"amax has shape {tuple(amax.shape)} on {amax.device}; expected {tuple(own.shape)} on {own.device}. "
            "Pass one value for each expert."
        )
    if experts := _flagged_experts(~(amax.isfinite() & (amax >= own))):
        raise ValueError(
            f"amax is not finite, or is below the weight's largest magnitude, in experts {experts}. "
            "Pass the maximum of weight.abs().amax((1, 2)) over all shards, taken after any cast."
        )


def _flagged_experts(flags: Tensor) -> list[int]:
    # Reading a value waits for the GPU, which a graph capture forbids.
    if flags.is_cuda and torch.cuda.is_current_stream_capturing():
        return []
    return flags.nonzero()[:, 0].unique().tolist() if flags.any() else []


def check_routing(hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
    check_float("hidden_states", hidden.dtype)
    check_float("topk_weights", topk_weights.dtype)
    if topk_ids.dtype not in INDEX_DTYPES:
        raise ValueError(f"topk_ids is {topk_ids.dtype}; expected int32 or int64. Do the ids come before the weights?")
    if (hidden.ndim, topk_ids.ndim) != (2, 2) or topk_ids.shape != topk_weights.shape or len(hidden) != len(topk_ids):
        raise ValueError(
            f"hidden_states, topk_ids and topk_weights have shapes {tuple(hidden.shape)}, {tuple(topk_ids.shape)} and "
            f"{tuple(topk_weights.shape)}; expected (tokens, hidden), (tokens, k) and (tokens, k). Flatten any batch."
        )
    if torch.is_grad_enabled() and (hidden.requires_grad or topk_weights.requires_grad):
        raise ValueError(
            "fused_moe got an input that requires a gradient, and it has no backward pass. "
            "Call it under torch.no_grad(), or train on fake_quantize(weight, format)."
        )


def check_expert_shapes(width: int, gate_up: Sequence[int], down: Sequence[int]) -> None:
    experts, _, intermediate = down
    if tuple(gate_up) != (experts, 2 * intermediate, width) or down[1] != width:
        raise ValueError(
            f"gate_up and down have shapes {tuple(gate_up)} and {tuple(down)}; for hidden states of width {width}, "
            f"expected (experts, 2 * intermediate, {width}) and (experts, {width}, intermediate). "
            "Transpose weights that are stored as (experts, in, out) before packing them."
        )


def check_expert_map(expert_map: Tensor | None) -> None:
    if expert_map is not None and (
        expert_map.dtype not in INDEX_DTYPES or expert_map.ndim != 1 or not len(expert_map)
    ):
        raise ValueError(
            f"expert_map is {expert_map.dtype} of shape {tuple(expert_map.shape)}; expected int32 or int64. "
            "Pass one entry for each of the model's experts."
        )


def check_one_device(**tensors: Tensor | None) -> None:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        found = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"Found {found}; expected one device. Move them together.")
