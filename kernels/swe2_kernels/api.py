"""The public functions: they check their arguments and hand them to the device's backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swe2_kernels import checks
from swe2_kernels.backends import backend_for
from swe2_kernels.formats import nvfp4_global_scale
from swe2_kernels.packed import PackedWeight
from swe2_kernels.routing import Routing

Rounder = Callable[[Tensor, str, Tensor | None], tuple[Tensor, Tensor]]


def quantize(weight: Tensor, format: str, *, amax: Tensor | None = None) -> PackedWeight:
    """Pack a stack of expert matrices.

    Args:
        weight: `(experts, out, in)`, with `in` a multiple of 16, already in the engine's dtype.
        format: `"nvfp4"` or `"fp8"`.
        amax: For a tensor-parallel shard, each expert's largest magnitude over all shards, `(experts,)`. The shard
            then gets the codes that it has in the whole weight. FP8 has no scale per expert, and ignores it.
    """
    data, scales, global_scale = _round(backend_for(weight.device).quantize, weight, format, amax)
    return PackedWeight(format, data, scales, global_scale, weight.dtype)


def fake_quantize(weight: Tensor, format: str, *, amax: Tensor | None = None) -> Tensor:
    """`quantize(weight, format, amax=amax).dequantize()`, through which the gradient passes unchanged."""
    return _StraightThrough.apply(weight, format, amax)


def fused_moe(
    hidden_states: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    *,
    expert_map: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its experts of `topk_weight * down(silu(gate(x)) * up(x))`.

    Activations are not quantized, and there is no backward pass. On a GPU it can be captured in a CUDA graph.

    Args:
        hidden_states: `(tokens, hidden)`. The result has the same shape and dtype.
        topk_ids: `(tokens, k)`, int32 or int64. An id that names no expert, such as -1, adds nothing.
        topk_weights: `(tokens, k)`.
        gate_up: `(experts, 2 * intermediate, hidden)`, the gate's rows first.
        down: `(experts, hidden, intermediate)`.
        expert_map: For expert parallelism, the index in `gate_up` and `down` of each of the model's experts, or -1
            for those of other ranks. The ranks' results add up to the whole layer's.
    """
    checks.check_routing(hidden_states, topk_ids, topk_weights)
    checks.check_expert_shapes(hidden_states.shape[1], gate_up.shape, down.shape)
    checks.check_expert_map(expert_map)
    checks.check_one_device(
        hidden_states=hidden_states,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        gate_up=gate_up.data,
        down=down.data,
        expert_map=expert_map,
    )
    backend = backend_for(hidden_states.device)
    if topk_ids.numel() == 0:
        return torch.zeros_like(hidden_states)
    routing = Routing(
        topk_ids.contiguous(), topk_weights.contiguous(), None if expert_map is None else expert_map.contiguous()
    )
    return backend.fused_moe(hidden_states.contiguous(), routing, gate_up, down)


def _round(rounder: Rounder, weight: Tensor, format: str, amax: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    checks.check_format(format)
    checks.check_float("weight", weight.dtype)
    checks.check_packable(weight.shape, format)
    weight = weight.detach().contiguous()
    if format == "fp8":
        rounded, scales = rounder(weight, format, None)
        # The scales show a NaN as well as the weight does, and that saves a pass over it.
        checks.check_finite(scales)
        return rounded, scales, None
    own_amax = backend_for(weight.device).expert_amax(weight)
    if amax is not None:
        checks.check_finite(own_amax)
        checks.check_shared_amax(amax, own_amax)
    global_scale = nvfp4_global_scale(own_amax if amax is None else amax.detach())
    rounded, scales = rounder(weight, format, global_scale)
    # Last, so that a GPU has all of the work queued while the host waits for the answer.
    checks.check_finite(own_amax)
    return rounded, scales, global_scale


class _StraightThrough(torch.autograd.Function):
    # The usual `w + (q - w).detach()` rounds twice, so it would not give the engine's values.
    @staticmethod
    def forward(ctx: Any, weight: Tensor, format: str, amax: Tensor | None) -> Tensor:
        return _round(backend_for(weight.device).fake_quantize, weight, format, amax)[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0], None, None
