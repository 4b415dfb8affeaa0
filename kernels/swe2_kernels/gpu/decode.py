"""Turn packed weights into the left operand of a matrix product without moving them between threads.

A row is read in chunks of 16 words: four threads take four words each. Shifts and masks turn a word into pairs of
bfloat16, each pair holding one code from either half of the word. A tensor core wants a row's pairs dealt to the four
threads in turn. So we leave the pairs where they are, which shuffles the columns within a chunk, and store the
activations shuffled in the same way. `CODES` is the number of codes in half a word: 4 for NVFP4, and 2 for FP8.
"""

import triton
import triton.language as tl

# Codes land on bfloat16's lowest exponents, and no scale can be large enough to undo all of that. The native path
# leaves these factors in the weights, and the product takes them out of its float32 sums.
NVFP4_RESIDUE = tl.constexpr(2.0**-7)
FP8_RESIDUE = tl.constexpr(2.0**-32)


@triton.jit
def column_at(position: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """The column that decoding puts at `position`."""
    half, thread, code, word = position % 2, position // 2 % 4, position // 8 % CODES, position // (8 * CODES) % 4
    return position // (32 * CODES) * (32 * CODES) + ((thread * 4 + word) * 2 + half) * CODES + code


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    """A pair of bfloat16 as float32, on a new last axis."""
    return tl.join((pairs << 16).to(tl.float32, bitcast=True), (pairs & 0xFFFF0000).to(tl.float32, bitcast=True))


@triton.jit
def _scale_pairs(pairs: tl.tensor, high: tl.tensor, low: tl.tensor | None) -> tl.tensor:
    """`pair * high + pair * low` in packed bfloat16 arithmetic, which Triton would not choose by itself."""
    if low is None:
        first, second = tl.inline_asm_elementwise(
            "{ .reg .b32 t; mov.b32 t, 0x80008000; fma.rn.bf16x2 t, $2, $3, t; mov.b32 {$0, $1}, t; }",
            "=h,=h,r,r",
            [pairs, high],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    else:
        first, second = tl.inline_asm_elementwise(
            "{ .reg .b32 t; mov.b32 t, 0x80008000; fma.rn.bf16x2 t, $2, $4, t; fma.rn.bf16x2 t, $2, $3, t;"
            " mov.b32 {$0, $1}, t; }",
            "=h,=h,r,r,r",
            [pairs, high, low],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    return tl.join(first, second)


@triton.jit
def _twice(values: tl.tensor) -> tl.tensor:
    """A float32's top half, as a pair of bfloat16."""
    return (values.to(tl.uint32, bitcast=True) >> 16) * 0x10001


@triton.jit
def _select(mask: tl.constexpr, chosen: tl.tensor, other: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Bits from `chosen` where the mask is set. LLVM would merge this with the masks that follow, at a loss."""
    if NATIVE:
        arguments = [chosen, other, tl.full(chosen.shape, mask, tl.uint32)]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", arguments, tl.uint32, True, 1)
    else:
        return (chosen & mask) | (other & (0xFFFFFFFF - mask))


@triton.jit
def _as_operand(values: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """From `(rows, words, half, code...)` to `(rows, positions)`."""
    ROWS: tl.constexpr = values.shape[0]
    WORDS: tl.constexpr = values.shape[1]
    values = tl.reshape(values, (ROWS, WORDS // 16, 4, 4, 2, CODES))
    return tl.reshape(tl.permute(values, (0, 1, 3, 5, 2, 4)), (ROWS, WORDS * 2 * CODES))


@triton.jit
def decode_nvfp4(words: tl.tensor, scale_codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Codes times block scales, which is exact in bfloat16. `words` is `(rows, n)`, `scale_codes` `(rows, n / 2)`."""
    # Each of these holds two codes a half, four bits apart, with their signs moved six bits away from the rest.
    early = _select(0x01DC01DC, words << 2, words << 8, NATIVE)
    late = _select(0x01DC01DC, words >> 6, words, NATIVE)
    pairs = tl.join(tl.join(early << 4, late << 4), tl.join(early, late)) & 0x81C081C0
    scales = (scale_codes.to(tl.uint32) << 20).to(tl.float32, bitcast=True) * 2.0**120
    if NATIVE:
        scales = _twice(scales * (2.0**126 * NVFP4_RESIDUE))
    scales = tl.reshape(tl.join(scales, scales), words.shape)[:, :, None, None]
    values = _scale_pairs(pairs, scales, None) if NATIVE else _halves(pairs) * 2.0**126 * scales[:, :, :, :, None]
    return _as_operand(tl.permute(values, (0, 1, 4, 2, 3)), 4)


@triton.jit
def decode_fp8(words: tl.tensor, scales: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Codes times scales. `words` is `(rows, n)`, within one block of columns, and `scales` is `(rows,)`."""
    even = _select(0x07F007F0, words << 4, words << 8, NATIVE)
    odd = _select(0x07F007F0, words >> 4, words, NATIVE)
    pairs = tl.join(even, odd) & 0x87F087F0
    scales = scales[:, None, None]
    if NATIVE:
        # One bfloat16 can't hold a scale, and its error would be shared by the whole block. Two nearly can.
        scales *= 2.0**120 * FP8_RESIDUE
        high = (scales.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
        values = _scale_pairs(pairs, _twice(high), _twice(scales - high))
    else:
        values = _halves(pairs) * 2.0**120 * scales[:, :, :, None]
    return _as_operand(tl.permute(values, (0, 1, 3, 2)), 2)
