"""Quantize and fake-quantize, bit for bit as `codec` does. Launch these with `enable_fp_fusion=False`."""

import triton
import triton.language as tl

from swe2_kernels.gpu.rounding import narrow, round_e2m1, round_e4m3, widen


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    # As integers, magnitudes keep their order and NaN is the largest, so a maximum never loses one.
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _sign(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) >> 31) & 1


@triton.jit
def _with_sign(magnitudes: tl.tensor, values: tl.tensor) -> tl.tensor:
    return (magnitudes.to(tl.int32, bitcast=True) | (_sign(values) << 31)).to(tl.float32, bitcast=True)


@triton.jit
def amax_kernel(weight: tl.tensor, partial_amax: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> None:
    """The largest magnitude in each tile of each expert's `size` weights."""
    tile, expert = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    at = tile * TILE + tl.arange(0, TILE)
    values = widen(tl.load(weight + expert * size + at, mask=at < size, other=0.0))
    amax = tl.max(_magnitude_bits(values)).to(tl.float32, bitcast=True)
    tl.store(partial_amax + expert * tl.num_programs(0) + tile, amax)


@triton.jit
def nvfp4_kernel(
    weight: tl.tensor,
    global_scales: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    blocks: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Round TILE of an expert's `blocks` blocks. A uint8 `output` gets codes, and any other gets values."""
    expert = tl.program_id(1).to(tl.int64)
    block = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = (block < blocks)[:, None]
    block = (expert * blocks + block)[:, None]
    values = widen(tl.load(weight + block * 16 + tl.arange(0, 16), mask=live, other=0.0))
    global_scale = tl.load(global_scales + expert)

    scale, scale_codes = round_e4m3(global_scale * (tl.max(tl.abs(values), 1, keep_dims=True) * (1.0 / 6.0)))
    step = scale * tl.div_rn(1.0, global_scale)
    inverse = tl.where(step > 0, tl.div_rn(1.0, tl.where(step > 0, step, 1.0)), 0.0)
    rounded, codes = round_e2m1(tl.abs(values) * inverse)

    tl.store(scales + block, scale_codes.to(tl.uint8), mask=live)
    if output.dtype.element_ty == tl.uint8:
        low, high = tl.split(tl.reshape(codes | (_sign(values) << 3), (TILE, 8, 2)))
        tl.store(output + block * 8 + tl.arange(0, 8), (low | (high << 4)).to(tl.uint8), mask=live)
    else:
        result = _with_sign(rounded * tl.div_rn(scale, global_scale), values)
        tl.store(output + block * 16 + tl.arange(0, 16), narrow(result, output.dtype.element_ty), mask=live)


@triton.jit
def fp8_kernel(weight: tl.tensor, scales: tl.tensor, output: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> None:
    """Round one 128 x 128 block. A uint8 `output` gets codes, and any other gets values."""
    expert = tl.program_id(2).to(tl.int64)
    row = (tl.program_id(1) * 128 + tl.arange(0, 128))[:, None]
    column = (tl.program_id(0) * 128 + tl.arange(0, 128))[None, :]
    at, live = (expert * rows + row) * columns + column, (row < rows) & (column < columns)
    values = widen(tl.load(weight + at, mask=live, other=0.0))

    amax = tl.max(_magnitude_bits(values)).to(tl.float32, bitcast=True)
    scale = tl.div_rn(tl.where(amax < 1e-4, 1e-4, amax), 448.0)
    rounded, codes = round_e4m3(tl.abs(values) * tl.div_rn(1.0, scale))

    tl.store(scales + (expert * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0), scale)
    if output.dtype.element_ty == tl.uint8:
        tl.store(output + at, (codes | (_sign(values) << 7)).to(tl.uint8), mask=live)
    else:
        tl.store(output + at, narrow(_with_sign(rounded * scale, values), output.dtype.element_ty), mask=live)
