"""The kernels on either side of the two products: one deals slots to tiles, and one sums them back into tokens.

A slot is one choice of one token, numbered `token * k + choice`. A tile is up to TILE slots that chose one expert.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from swe2_kernels.gpu.decode import column_at


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """With OVERLAP, a kernel is launched while the one before it runs, and must call this before it touches memory."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _load_experts(
    ids: tl.tensor, expert_map: tl.tensor | None, known_ids: tl.tensor, slots: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The slots' experts on this rank; negative if their ids are unknown."""
    experts = tl.load(ids + slots, mask=live, other=-1)
    known = (experts >= 0) & (experts < known_ids)
    if expert_map is None:
        return tl.where(known, experts, -1).to(tl.int32)
    else:
        return tl.minimum(tl.load(expert_map + experts, mask=known, other=-1), 1 << 30).to(tl.int32)


@triton.jit
def _first_tile(expert: tl.tensor, earlier_slots: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    # Each earlier expert that has slots needs at most one tile that isn't full. Leaving room for that wastes a few
    # tiles, and lets every expert find its own without hearing from the others.
    return earlier_slots // TILE + tl.minimum(expert, earlier_slots)


@triton.jit
def _deal_slots(
    expert: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor | None,
    tile_experts: tl.tensor,
    tile_slots: tl.tensor,
    slot_count: tl.tensor,
    experts: tl.tensor,
    known_ids: tl.tensor,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    lane = tl.arange(0, SCAN)
    earlier = tl.zeros((SCAN,), tl.int32)
    for first in range(0, slot_count, SCAN):
        chosen = _load_experts(ids, expert_map, known_ids, first + lane, first + lane < slot_count)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    earlier_slots = tl.sum(earlier)
    first_tile = _first_tile(expert, earlier_slots, TILE)

    tile_slots += first_tile * TILE
    count = 0
    for first in range(0, slot_count, SCAN):
        mine = _load_experts(ids, expert_map, known_ids, first + lane, first + lane < slot_count) == expert
        tl.store(tile_slots + count + tl.cumsum(mine.to(tl.int32)) - 1, first + lane, mask=mine)
        count += tl.sum(mine.to(tl.int32))
    tiles = (count + TILE - 1) // TILE
    padding = count + tl.arange(0, TILE)
    tl.store(tile_slots + padding, -1, mask=padding < tiles * TILE)

    # The last expert also marks the tiles that ignored slots left unused.
    room = (
        _first_tile(expert + 1, tl.where(expert + 1 == experts, slot_count, earlier_slots + count), TILE) - first_tile
    )
    for first in range(0, room, 128):
        tile = first + tl.arange(0, 128)
        tl.store(tile_experts + first_tile + tile, tl.where(tile < tiles, expert, -1), mask=tile < room)


@triton.jit(do_not_specialize=["slot_count", "experts", "known_ids"])
def prepare_kernel(
    hidden: tl.tensor,
    shuffled: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor | None,
    tile_experts: tl.tensor,
    tile_slots: tl.tensor,
    slot_count: tl.tensor,
    experts: tl.tensor,
    known_ids: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    CODES: tl.constexpr,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Two jobs in one launch: a program for each expert fills its tiles, then those left shuffle SPAN of a token."""
    await_inputs(OVERLAP)
    program = tl.program_id(0)
    if program < experts:
        _deal_slots(program, ids, expert_map, tile_experts, tile_slots, slot_count, experts, known_ids, TILE, SCAN)
    else:
        SPANS: tl.constexpr = (PADDED_WIDTH + SPAN - 1) // SPAN
        token = ((program - experts) // SPANS).to(tl.int64)
        position = (program - experts) % SPANS * SPAN + tl.arange(0, SPAN)
        column = column_at(position, CODES)
        values = tl.load(hidden + token * WIDTH + column, mask=column < WIDTH, other=0.0)
        tl.store(shuffled + token * PADDED_WIDTH + position, values, mask=position < PADDED_WIDTH)


@triton.jit(do_not_specialize=["experts", "known_ids"])
def combine_kernel(
    products: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor | None,
    output: tl.tensor,
    experts: tl.tensor,
    known_ids: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A token's weighted sum over its slots. No atomics, so that a rollout can be repeated exactly."""
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros((SPAN,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        expert = _load_experts(ids, expert_map, known_ids, slot, True)
        # An ignored slot's row was never written. Reading it anyway lets the load start before its id has arrived.
        product = tl.load(products + slot * WIDTH + column, mask=column < WIDTH).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < experts), product * tl.load(weights + slot).to(tl.float32), 0.0)
    tl.store(output + token * WIDTH + column, total.to(output.dtype.element_ty), mask=column < WIDTH)
