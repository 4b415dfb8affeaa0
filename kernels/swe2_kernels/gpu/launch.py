"""Shape the launches that make up one MoE layer."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from swe2_kernels.gpu.product import product_kernel
from swe2_kernels.gpu.slots import combine_kernel, prepare_kernel
from swe2_kernels.packed import PackedWeight
from swe2_kernels.routing import Routing

CODES_PER_HALF_WORD = {"nvfp4": 4, "fp8": 2}


class Blocking(NamedTuple):
    """How a product is cut up: a program takes `band` rows, `step` columns at a time, loading `stages` steps ahead."""

    band: int
    step: int
    stages: int
    warps: int


class Tiles(NamedTuple):
    """The expert of each tile, and its slots. Unused tiles and unused places in a tile hold -1."""

    experts: Tensor
    slots: Tensor


@functools.cache
def can_overlap(device: torch.device) -> bool:
    """Whether a kernel may be launched before the one ahead of it ends: programmatic dependent launch."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def is_native(inputs: Tensor) -> bool:
    """Whether weights are scaled by the GPU's bfloat16 instructions. Otherwise they go through float32."""
    return inputs.is_cuda and inputs.dtype == torch.bfloat16


def known_ids(routing: Routing, experts: int) -> int:
    """The number of experts that the router chooses from."""
    return experts if routing.expert_map is None else len(routing.expert_map)


def prepare(hidden: Tensor, routing: Routing, gate_up: PackedWeight, tile: int) -> tuple[Tensor, Tiles]:
    """The hidden states, shuffled to meet `gate_up`, and the slots, dealt to tiles."""
    experts, slots, span = len(gate_up.data), routing.ids.numel(), 1024
    shuffled = hidden.new_empty(len(hidden), _padded_width(gate_up))
    count = slots // tile + min(experts, slots)
    tiles = Tiles(hidden.new_empty(count, dtype=torch.int32), hidden.new_empty(count, tile, dtype=torch.int32))
    scan, warps = (256, 4) if slots <= 256 else (1024, 4) if slots <= 4096 else (4096, 8)
    prepare_kernel[(experts + len(hidden) * -(-shuffled.shape[1] // span),)](
        *(hidden, shuffled, routing.ids, routing.expert_map, *tiles, slots, experts, known_ids(routing, experts)),
        WIDTH=hidden.shape[1],
        PADDED_WIDTH=shuffled.shape[1],
        CODES=CODES_PER_HALF_WORD[gate_up.format],
        TILE=tile,
        SCAN=scan,
        SPAN=span,
        OVERLAP=can_overlap(hidden.device),
        launch_pdl=can_overlap(hidden.device),
        num_warps=warps,
    )
    return shuffled, tiles


def activate(
    shuffled: Tensor, tiles: Tiles, gate_up: PackedWeight, down: PackedWeight, top_k: int, blocking: Blocking
) -> Tensor:
    """`silu(gate(x)) * up(x)` for each slot, shuffled to meet `down`."""
    activations = shuffled.new_empty(len(shuffled) * top_k, _padded_width(down))
    _product(shuffled, tiles, gate_up, activations, CODES_PER_HALF_WORD[down.format], blocking)
    return activations


def project_down(activations: Tensor, tiles: Tiles, down: PackedWeight, blocking: Blocking) -> Tensor:
    products = activations.new_empty(len(activations), down.shape[1])
    _product(activations, tiles, down, products, 0, blocking)
    return products


def combine(products: Tensor, routing: Routing, experts: int) -> Tensor:
    (tokens, top_k), width = routing.ids.shape, products.shape[1]
    output = products.new_empty(tokens, width)
    span = 256 if tokens <= 128 else 1024
    combine_kernel[(tokens, triton.cdiv(width, span))](
        *(products, routing.ids, routing.weights, routing.expert_map, output, experts, known_ids(routing, experts)),
        WIDTH=width,
        TOP_K=top_k,
        SPAN=span,
        OVERLAP=can_overlap(products.device),
        launch_pdl=can_overlap(products.device),
    )
    return output


def _padded_width(weight: PackedWeight) -> int:
    chunk = 32 * CODES_PER_HALF_WORD[weight.format]
    return -(-weight.shape[2] // chunk) * chunk


def _product(
    inputs: Tensor, tiles: Tiles, weight: PackedWeight, outputs: Tensor, down_codes: int, blocking: Blocking
) -> None:
    _, rows, columns = weight.shape
    scales = weight.scales if weight.global_scale is None else weight.scales.view(torch.uint8)
    bands = -(-outputs.shape[1] * (2 if down_codes else 1) // blocking.band)
    product_kernel[(len(tiles.experts) * bands,)](
        *(inputs, weight.data.view(torch.uint8), scales, weight.global_scale, outputs, *tiles),
        ROWS=rows,
        COLUMNS=columns,
        INPUT_WIDTH=inputs.shape[1],
        OUTPUT_WIDTH=outputs.shape[1],
        SLOTS_PER_INPUT=len(outputs) // len(inputs),
        DOWN_CODES=down_codes,
        TILE=tiles.slots.shape[1],
        NATIVE=is_native(inputs),
        OVERLAP=can_overlap(inputs.device),
        BAND=blocking.band,
        STEP=blocking.step,
        STAGES=blocking.stages,
        launch_pdl=can_overlap(inputs.device),
        num_warps=blocking.warps,
    )
