"""Hand tensors to the Triton kernels."""

import torch
import triton
from torch import Tensor

from swe2_kernels.formats import NVFP4_BLOCK, storage
from swe2_kernels.gpu import launch, tuning
from swe2_kernels.gpu.quantize import amax_kernel, fp8_kernel, nvfp4_kernel
from swe2_kernels.packed import PackedWeight
from swe2_kernels.routing import Routing

AMAX_TILE = 16384
NVFP4_TILE = 256


def expert_amax(weight: Tensor) -> Tensor:
    size = weight[0].numel()
    partial_amax = weight.new_empty(len(weight), triton.cdiv(size, AMAX_TILE), dtype=torch.float32)
    with torch.cuda.device_of(weight):
        amax_kernel[partial_amax.shape[::-1]](weight, partial_amax, size, TILE=AMAX_TILE, num_warps=8)
    return partial_amax.amax(1)


def quantize(weight: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    data = storage(weight.shape, format)[0].empty(weight.device)
    return data, _round_into(data.view(torch.uint8), weight, format, global_scale)


def fake_quantize(weight: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    values = torch.empty_like(weight)
    return values, _round_into(values, weight, format, global_scale)


def _round_into(output: Tensor, weight: Tensor, format: str, global_scale: Tensor | None) -> Tensor:
    experts, rows, columns = weight.shape
    scales = storage(weight.shape, format)[1].empty(weight.device)
    with torch.cuda.device_of(weight):
        if format == "fp8":
            fp8_kernel[scales.shape[::-1]](weight, scales, output, rows, columns, num_warps=8, enable_fp_fusion=False)
        else:
            blocks = rows * columns // NVFP4_BLOCK
            nvfp4_kernel[(triton.cdiv(blocks, NVFP4_TILE), experts)](
                weight, global_scale, scales.view(torch.uint8), output, blocks, TILE=NVFP4_TILE, enable_fp_fusion=False
            )
    return scales


def fused_moe(hidden: Tensor, routing: Routing, gate_up: PackedWeight, down: PackedWeight) -> Tensor:
    with torch.cuda.device_of(hidden):
        plan = tuning.plan_for(hidden, routing, gate_up, down)
        shuffled, tiles = launch.prepare(hidden, routing, gate_up, plan.tile)
        activations = launch.activate(shuffled, tiles, gate_up, down, routing.ids.shape[1], plan.gate_up)
        products = launch.project_down(activations, tiles, down, plan.down)
        return launch.combine(products, routing, len(down.data))
