"""The grouped matrix product on packed weights.

Weights are the left operand and tokens the right one. A Hopper tensor core reads its left operand from registers,
where decoding leaves it, and needs 64 rows of it but only a few columns of the other, which suits small batches.
"""

import triton
import triton.language as tl

from swe2_kernels.gpu.decode import FP8_RESIDUE, NVFP4_RESIDUE, column_at, decode_fp8, decode_nvfp4
from swe2_kernels.gpu.slots import await_inputs


@triton.jit
def _load_step(
    pointers: tl.tensor, live: tl.tensor, step: tl.tensor, STEP: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """The `step`-th STEP entries of the rows at `pointers`; zeros past COUNT, and in rows that aren't live."""
    at = (step * STEP + tl.arange(0, STEP))[None, :]
    if COUNT % STEP:
        live &= at < COUNT
    return tl.load(pointers[:, None] + at, mask=live, other=0)


@triton.jit
def _multiply(
    inputs: tl.tensor,
    live: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor | None,
    expert: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUT_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """`rows` of an expert's matrix times the shuffled vectors at `inputs`."""
    PER_WORD: tl.constexpr = 4 if global_scales is None else 8
    words = data.to(tl.pointer_type(tl.uint32)) + expert * (ROWS * COLUMNS // PER_WORD) + rows * (COLUMNS // PER_WORD)
    if global_scales is None:
        tl.static_assert(STEP <= 128, "a step must stay within one FP8 block")
        scales += (expert * ((ROWS + 127) // 128) + rows // 128) * ((COLUMNS + 127) // 128)
        factor = 1.0 / FP8_RESIDUE if NATIVE else 1.0
    else:
        scales += expert * (ROWS * COLUMNS // 16) + rows * (COLUMNS // 16)
        factor = tl.div_rn(1.0 / NVFP4_RESIDUE if NATIVE else 1.0, tl.load(global_scales + expert))

    every_row = tl.full((1, 1), True, tl.int1)
    sums = tl.zeros((rows.shape[0], inputs.shape[0]), tl.float32)
    for step in tl.range(0, (COLUMNS + STEP - 1) // STEP, num_stages=STAGES):
        codes = _load_step(words, every_row, step, STEP // PER_WORD, COLUMNS // PER_WORD)
        if global_scales is None:
            weights = decode_fp8(codes, tl.load(scales + step * STEP // 128), NATIVE)
        else:
            weights = decode_nvfp4(codes, _load_step(scales, every_row, step, STEP // 16, COLUMNS // 16), NATIVE)
        vectors = _load_step(inputs, live[:, None], step, STEP, INPUT_WIDTH)
        sums = tl.dot(weights.to(vectors.dtype), tl.trans(vectors), sums, input_precision="ieee")
    return sums * factor


@triton.jit
def gate_and_up_features(band: tl.tensor, BAND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Eight features of the gate, then the same eight of `up`, and so on: a thread's sums are eight rows apart."""
    lane = tl.arange(0, BAND)
    return band * (BAND // 2) + lane // 16 * 8 + lane % 8, lane // 8 % 2


@triton.jit
def silu_gate(sums: tl.tensor) -> tl.tensor:
    BAND: tl.constexpr = sums.shape[0]
    TILE: tl.constexpr = sums.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(sums, (BAND // 16, 2, 8, TILE)), (0, 2, 3, 1)))
    return tl.reshape(gate * tl.sigmoid(gate) * up, (BAND // 2, TILE))


@triton.jit
def product_kernel(
    inputs: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor | None,
    outputs: tl.tensor,
    tile_experts: tl.tensor,
    tile_slots: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUT_WIDTH: tl.constexpr,
    OUTPUT_WIDTH: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,
    DOWN_CODES: tl.constexpr,
    TILE: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
    BAND: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """BAND rows of one expert's matrix times one tile of slots, STEP columns at a time.

    For `down`, DOWN_CODES is 0. For `gate_up` it is `down`'s CODES, and the output is gated, shuffled and padded.
    """
    BANDS: tl.constexpr = ((2 if DOWN_CODES else 1) * OUTPUT_WIDTH + BAND - 1) // BAND
    tile, band = tl.program_id(0) // BANDS, tl.program_id(0) % BANDS
    await_inputs(OVERLAP)
    expert = tl.load(tile_experts + tile).to(tl.int64)
    slots = tl.load(tile_slots + tile * TILE + tl.arange(0, TILE))
    if expert < 0:
        return
    live = slots >= 0
    inputs += (tl.maximum(slots, 0) // SLOTS_PER_INPUT).to(tl.int64) * INPUT_WIDTH
    if DOWN_CODES:
        position = band * (BAND // 2) + tl.arange(0, BAND // 2)
        features, is_up = gate_and_up_features(band, BAND)
        # Reading the rows in shuffled order costs nothing, where writing the outputs so would scatter the stores.
        rows = tl.minimum(column_at(features, DOWN_CODES), ROWS // 2 - 1) + is_up * (ROWS // 2)
    else:
        position = band * BAND + tl.arange(0, BAND)
        rows = tl.minimum(position, ROWS - 1)
    sums = _multiply(
        inputs, live, data, scales, global_scales, expert, rows, ROWS, COLUMNS, INPUT_WIDTH, STEP, STAGES, NATIVE
    )
    if DOWN_CODES:
        sums = silu_gate(sums)
        if OUTPUT_WIDTH != ROWS // 2:
            sums = tl.where(column_at(position, DOWN_CODES)[:, None] < ROWS // 2, sums, 0.0)
    outputs += slots.to(tl.int64)[None, :] * OUTPUT_WIDTH + position[:, None]
    tl.store(outputs, sums.to(outputs.dtype.element_ty), mask=live[None, :] & (position < OUTPUT_WIDTH)[:, None])
