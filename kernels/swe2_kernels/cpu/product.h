/* Rows of one packed matrix times a few float32 vectors. */
#pragma once

#include "vector.h"

enum {
    CHUNK = 64,      /* NVFP4 weights in one vector load. Inputs are padded with zeros to a multiple of it. */
    PANEL_ROWS = 4,  /* With PANEL_INPUTS, twelve accumulators: what AVX2's sixteen registers leave room for. */
    PANEL_INPUTS = 3,
    MAX_ROWS = 32,
    MAX_INPUTS = 48,
    PREFETCH_BYTES = 1024,
};

typedef struct {
    const uint8_t *codes;
    const void *scales;
    const float *global_scales; /* NULL for FP8. */
    int64_t rows, columns;
} Matrix;

static inline int64_t padded(int64_t columns) { return ceil_div(columns, CHUNK) * CHUNK; }

/* Where an input's column has to be to meet its weight. NVFP4 comes out of `decode_chunk` shuffled, and it is
 * cheaper to shuffle the inputs once than every row of weights. */
static inline int64_t position(const Matrix *matrix, int64_t column) {
    if (!matrix->global_scales) return column;
    int64_t block = column / 16 % 4, within = column % 16;
    return column / CHUNK * CHUNK + (block % 2 * 4 + within % 4) * 8 + block / 2 * 4 + within / 4;
}

/* Sixteen e4m3 codes over 256: their bits, moved into place, are those of a float16. */
INLINE __m256i e4m3_as_halves(__m128i codes) {
    return _mm256_and_si256(_mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7), _mm256_set1_epi16((short)0xBF80));
}

INLINE void decode_fp8(const uint8_t *codes, __m256 values[2]) {
    __m256i halves = e4m3_as_halves(_mm_loadu_si128((const __m128i *)codes));
    values[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    values[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

typedef struct {
    __m256 values[8];
    __m256 scales[2]; /* Over 256; the first is for values 0 to 3. */
} Chunk;

/* Looks up the two bytes of each code's bfloat16, which is the top half of its float32. */
INLINE Chunk decode_chunk(const uint8_t *codes, const uint8_t *scales) {
    const __m256i top = _mm256_broadcastsi128_si256(_mm_set_epi64x(0xC0C0C0C0BFBFBF80, 0x404040403F3F3F00));
    const __m256i bottom = _mm256_set1_epi64x(0xC0804000C0800000);
    __m256i bytes = _mm256_loadu_si256((const __m256i *)codes);
    Chunk chunk;
    for (int nibble = 0; nibble < 2; nibble++) {
        __m256i index = _mm256_and_si256(nibble ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
        __m256i low = _mm256_shuffle_epi8(bottom, index), high = _mm256_shuffle_epi8(top, index);
        __m256i pairs[2] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
        for (int block = 0; block < 2; block++) {
            chunk.values[4 * block + nibble] = as_floats(_mm256_slli_epi32(pairs[block], 16));
            chunk.values[4 * block + nibble + 2] = as_floats(_mm256_and_si256(pairs[block], ints(~0xFFFF)));
        }
    }
    int32_t four;
    memcpy(&four, scales, sizeof four);
    const __m128i spread = _mm_setr_epi8(0, -1, 1, -1, -1, -1, -1, -1, 2, -1, 3, -1, -1, -1, -1, -1);
    __m256 steps = _mm256_cvtph_ps(_mm_slli_epi16(_mm_shuffle_epi8(_mm_cvtsi32_si128(four), spread), 7));
    chunk.scales[0] = _mm256_permute_ps(steps, 0x00);
    chunk.scales[1] = _mm256_permute_ps(steps, 0x55);
    return chunk;
}

/* The end of a row that fills only part of a chunk, without reading past it. */
INLINE Chunk decode_last_chunk(const uint8_t *codes, const uint8_t *scales, int64_t columns) {
    uint8_t all_codes[CHUNK / 2] = {0}, all_scales[CHUNK / NVFP4_BLOCK] = {0};
    for (int64_t block = 0; block < columns / NVFP4_BLOCK; block++) {
        memcpy(all_codes + 8 * block, codes + 8 * block, 8);
        all_scales[block] = scales[block];
    }
    return decode_chunk(all_codes, all_scales);
}

typedef struct {
    const uint8_t *codes;
    const void *scales;
    float factor; /* What is left to multiply a dot product by. */
} Row;

static inline Row find_row(const Matrix *matrix, int64_t expert, int64_t row) {
    int64_t first = (expert * matrix->rows + row) * matrix->columns;
    if (matrix->global_scales) {
        const uint8_t *scales = (const uint8_t *)matrix->scales + first / NVFP4_BLOCK;
        return (Row){matrix->codes + first / 2, scales, 256.0f / matrix->global_scales[expert]};
    }
    int64_t band = expert * ceil_div(matrix->rows, FP8_BLOCK) + row / FP8_BLOCK;
    const float *scales = (const float *)matrix->scales + band * ceil_div(matrix->columns, FP8_BLOCK);
    return (Row){matrix->codes + first, scales, 256.0f};
}

INLINE float sum_lanes(__m256 values) {
    __m128 sum = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
    return _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
}

INLINE void add_chunk(Chunk chunk, const float *input, __m256 sums[2]) {
    for (int block = 0; block < 2; block++) {
        __m256 sum = _mm256_mul_ps(chunk.values[4 * block], _mm256_load_ps(input + 32 * block));
        for (int i = 4 * block + 1; i < 4 * block + 4; i++)
            sum = _mm256_fmadd_ps(chunk.values[i], _mm256_load_ps(input + 8 * i), sum);
        sums[block] = _mm256_fmadd_ps(sum, chunk.scales[block], sums[block]);
    }
}

INLINE float dot_nvfp4(Row row, int64_t columns, const float *input) {
    const uint8_t *codes = row.codes, *scales = row.scales;
    __m256 sums[2] = {floats(0), floats(0)};
    for (; columns >= CHUNK; columns -= CHUNK, codes += CHUNK / 2, scales += CHUNK / NVFP4_BLOCK, input += CHUNK) {
        __builtin_prefetch(codes + PREFETCH_BYTES);
        add_chunk(decode_chunk(codes, scales), input, sums);
    }
    if (columns) add_chunk(decode_last_chunk(codes, scales, columns), input, sums);
    return sum_lanes(_mm256_add_ps(sums[0], sums[1])) * row.factor;
}

INLINE float dot_fp8(Row row, int64_t columns, const float *input) {
    const float *scales = row.scales;
    __m256 total = floats(0);
    for (int64_t first = 0; first < columns; first += FP8_BLOCK) {
        __m256 sums[2] = {floats(0), floats(0)}, values[2];
        __builtin_prefetch(row.codes + first + PREFETCH_BYTES);
        __builtin_prefetch(row.codes + first + PREFETCH_BYTES + 64);
        for (int64_t at = first; at < smaller(first + FP8_BLOCK, columns); at += 16) {
            decode_fp8(row.codes + at, values);
            for (int i = 0; i < 2; i++)
                sums[i] = _mm256_fmadd_ps(values[i], _mm256_load_ps(input + at + 8 * i), sums[i]);
        }
        total = _mm256_fmadd_ps(_mm256_add_ps(sums[0], sums[1]), floats(*scales++), total);
    }
    return sum_lanes(total) * row.factor;
}

INLINE void unpack_nvfp4(Row row, int64_t columns, float *out) {
    for (int64_t at = 0; at < columns; at += CHUNK) {
        const uint8_t *codes = row.codes + at / 2, *scales = (const uint8_t *)row.scales + at / NVFP4_BLOCK;
        __builtin_prefetch(codes + PREFETCH_BYTES);
        Chunk chunk =
            at + CHUNK <= columns ? decode_chunk(codes, scales) : decode_last_chunk(codes, scales, columns - at);
        for (int i = 0; i < 8; i++)
            _mm256_store_ps(out + at + 8 * i, _mm256_mul_ps(chunk.values[i], chunk.scales[i / 4]));
    }
}

INLINE void unpack_fp8(Row row, int64_t columns, float *out) {
    for (int64_t at = 0; at < columns; at += 16) {
        __m256 values[2], scale = floats(((const float *)row.scales)[at / FP8_BLOCK]);
        __builtin_prefetch(row.codes + at + PREFETCH_BYTES);
        decode_fp8(row.codes + at, values);
        for (int i = 0; i < 2; i++) _mm256_store_ps(out + at + 8 * i, _mm256_mul_ps(values[i], scale));
    }
}

INLINE void multiply_panel(const float *panel, int64_t width, const float *const *inputs, int count, float factor,
                           float (*out)[MAX_ROWS], int64_t first_row) {
    __m256 sums[PANEL_INPUTS][PANEL_ROWS] = {0};
    for (int64_t at = 0; at < width; at += 8) {
        __m256 values[PANEL_INPUTS];
        for (int i = 0; i < count; i++) values[i] = _mm256_load_ps(inputs[i] + at);
        for (int r = 0; r < PANEL_ROWS; r++) {
            __m256 weights = _mm256_load_ps(panel + r * width + at);
            __asm__("" : "+x"(weights)); /* Or GCC loads it again for each input. */
            for (int i = 0; i < count; i++) sums[i][r] = _mm256_fmadd_ps(weights, values[i], sums[i][r]);
        }
    }
#pragma GCC unroll 3
    for (int i = 0; i < count; i++) {
        __m256 sum = _mm256_hadd_ps(_mm256_hadd_ps(sums[i][0], sums[i][1]), _mm256_hadd_ps(sums[i][2], sums[i][3]));
        __m128 four = _mm_add_ps(_mm256_castps256_ps128(sum), _mm256_extractf128_ps(sum, 1));
        _mm_storeu_ps(out[i] + first_row, _mm_mul_ps(four, _mm_set1_ps(factor)));
    }
}

/* out[i][r] = row `first + r` of the expert . inputs[i]. One input is multiplied as the codes are decoded. More
 * share rows that are decoded once, into `panel`, which holds PANEL_ROWS padded rows. */
static AVX2 void project(const Matrix *matrix, int64_t expert, int64_t first, int64_t rows, const float *const *inputs,
                         int64_t count, float *panel, float (*out)[MAX_ROWS]) {
    int64_t columns = matrix->columns, width = matrix->global_scales ? padded(columns) : columns;
    if (count == 1) {
        for (int64_t r = 0; r < rows; r++) {
            Row row = find_row(matrix, expert, first + r);
            out[0][r] = matrix->global_scales ? dot_nvfp4(row, columns, *inputs) : dot_fp8(row, columns, *inputs);
        }
        return;
    }
    for (int64_t r = 0; r < rows; r += PANEL_ROWS) {
        Row row;
        for (int p = 0; p < PANEL_ROWS; p++) {
            row = find_row(matrix, expert, first + r + p);
            if (matrix->global_scales) unpack_nvfp4(row, columns, panel + p * width);
            else unpack_fp8(row, columns, panel + p * width);
        }
        /* Literal counts, so that each call is unrolled with its sums in registers. */
        int64_t i = 0;
        for (; i + 3 <= count; i += 3) multiply_panel(panel, width, inputs + i, 3, row.factor, out + i, r);
        if (count - i == 2) multiply_panel(panel, width, inputs + i, 2, row.factor, out + i, r);
        if (count - i == 1) multiply_panel(panel, width, inputs + i, 1, row.factor, out + i, r);
    }
}
