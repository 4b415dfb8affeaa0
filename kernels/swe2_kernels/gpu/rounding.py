"""Rounding to small float formats by hand in float32, which is exact on every GPU and in Triton's interpreter."""

import triton
import triton.language as tl


@triton.jit
def round_to(
    magnitudes: tl.tensor, LARGEST: tl.constexpr, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The nearest value of a format, ties to even, and its code."""
    LOWEST: tl.constexpr = (127 + MIN_EXPONENT) << 23
    clipped = tl.minimum(magnitudes, LARGEST)
    binade = tl.maximum(clipped.to(tl.int32, bitcast=True) & 0x7F800000, LOWEST)
    # Adding a power of two whose last bit is the format's step rounds, and counts the steps in the sum's low bits.
    magic = binade + ((23 - MANTISSA_BITS) << 23)
    total = clipped + magic.to(tl.float32, bitcast=True)
    codes = ((binade - LOWEST) >> (23 - MANTISSA_BITS)) + (total.to(tl.int32, bitcast=True) - magic)
    return total - magic.to(tl.float32, bitcast=True), codes


@triton.jit
def round_e4m3(magnitudes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return round_to(magnitudes, 448.0, 3, -6)


@triton.jit
def round_e2m1(magnitudes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return round_to(magnitudes, 6.0, 1, 0)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """To float32. The interpreter's own cast loses bfloat16's subnormals."""
    if values.dtype == tl.bfloat16:
        return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From finite float32, ties to even. The interpreter's own cast to bfloat16 truncates."""
    if DTYPE.is_bf16():
        bits = values.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)
