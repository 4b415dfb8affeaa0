"""The backend in plain torch: what the kernels are tested against, and what a CPU without them runs."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from swe2_kernels import codec
from swe2_kernels.formats import storage
from swe2_kernels.packed import PackedWeight, dequantize_expert
from swe2_kernels.routing import Routing


def expert_amax(weight: Tensor) -> Tensor:
    return torch.stack([matrix.abs().amax() for matrix in weight]).float()


def quantize(weight: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    data, scales = (part.empty(weight.device) for part in storage(weight.shape, format))
    for expert, matrix in enumerate(weight):
        data[expert], scales[expert] = (
            codec.encode_fp8(matrix) if global_scale is None else codec.encode_nvfp4(matrix, global_scale[expert])
        )
    return data, scales


def fake_quantize(weight: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    data, scales = quantize(weight, format, global_scale)
    return PackedWeight(format, data, scales, global_scale, weight.dtype).dequantize(), scales


def fused_moe(hidden: Tensor, routing: Routing, gate_up: PackedWeight, down: PackedWeight) -> Tensor:
    output = torch.zeros_like(hidden, dtype=torch.float32)
    ids = routing.local_ids()
    for expert in ids.unique().tolist():
        if 0 <= expert < gate_up.shape[0]:
            tokens, choices = torch.where(ids == expert)
            gate, up = (hidden[tokens].float() @ dequantize_expert(gate_up, expert).T).chunk(2, dim=1)
            product = (silu(gate) * up) @ dequantize_expert(down, expert).T
            output.index_add_(0, tokens, product * routing.weights[tokens, choices, None].float())
    return output.to(hidden.dtype)
