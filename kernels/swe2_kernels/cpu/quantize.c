/* Quantize and fake-quantize, bit for bit as codec.py does. */
#define _DEFAULT_SOURCE /* For madvise. */
#include <sys/mman.h>

#include "vector.h"

enum { FLOAT32, BFLOAT16, FLOAT16 }; /* The order of formats.FLOAT_DTYPES. */
enum { SERIAL_BELOW = 1 << 15 };     /* Waking the other threads costs more than this many weights do. */

typedef struct {
    const void *weight;
    int64_t dtype;
    uint8_t *codes; /* Either this is set, */
    void *values;   /* or this, for fake quantization. */
} Job;

INLINE __m256 load8(const Job *job, int64_t at) {
    if (job->dtype == FLOAT32) return _mm256_loadu_ps((const float *)job->weight + at);
    __m128i halves = _mm_loadu_si128((const __m128i *)((const uint16_t *)job->weight + at));
    if (job->dtype == FLOAT16) return _mm256_cvtph_ps(halves);
    return as_floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

INLINE __m128i narrow(__m256i words) {
    return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

INLINE __m128i to_bfloat16(__m256 values) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(as_bits(values), 16), ints(1));
    return narrow(_mm256_srli_epi32(_mm256_add_epi32(as_bits(values), _mm256_add_epi32(odd, ints(0x7FFF))), 16));
}

INLINE void store8(const Job *job, int64_t at, __m256 values) {
    if (job->dtype == FLOAT32) {
        _mm256_storeu_ps((float *)job->values + at, values);
        return;
    }
    __m128i halves = job->dtype == FLOAT16 ? _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT) : to_bfloat16(values);
    _mm_storeu_si128((__m128i *)((uint16_t *)job->values + at), halves);
}

INLINE __m256 magnitude(__m256 values) { return _mm256_andnot_ps(floats(-0.0f), values); }
INLINE __m256 sign(__m256 values) { return _mm256_and_ps(floats(-0.0f), values); }

/* Magnitudes are compared as integers, under which NaN is the largest and so is never lost. */
INLINE __m256i running_amax(const Job *job, int64_t at, int64_t count, __m256i amax) {
    for (int64_t i = 0; i < count; i += 8) amax = _mm256_max_epi32(amax, as_bits(magnitude(load8(job, at + i))));
    return amax;
}

INLINE float largest_lane(__m256i bits) {
    __m128i best = _mm_max_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
    best = _mm_max_epi32(best, _mm_shuffle_epi32(best, 0x4E));
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(best, _mm_shuffle_epi32(best, 0xB1))));
}

typedef struct {
    __m256 values;
    __m256i codes;
} Rounded;

/* Round magnitudes to a small float format. Adding a power of two whose last bit is the format's step makes the
 * processor round to nearest even, and leaves the number of steps in the low bits of the sum. */
INLINE Rounded round_to(__m256 magnitudes, float largest, int mantissa_bits, int min_exponent) {
    __m256 clipped = _mm256_min_ps(magnitudes, floats(largest));
    __m256i lowest = ints((127 + min_exponent) << 23);
    __m256i binade = _mm256_max_epi32(_mm256_and_si256(as_bits(clipped), ints(0x7F800000)), lowest);
    __m256i magic = _mm256_add_epi32(binade, ints((23 - mantissa_bits) << 23));
    __m256 sum = _mm256_add_ps(clipped, as_floats(magic));
    __m256i steps_below = _mm256_srli_epi32(_mm256_sub_epi32(binade, lowest), 23 - mantissa_bits);
    __m256i steps = _mm256_sub_epi32(as_bits(sum), magic);
    return (Rounded){_mm256_sub_ps(sum, as_floats(magic)), _mm256_add_epi32(steps_below, steps)};
}

INLINE Rounded round_e4m3(__m256 magnitudes) { return round_to(magnitudes, 448.0f, 3, -6); }
INLINE Rounded round_e2m1(__m256 magnitudes) { return round_to(magnitudes, 6.0f, 1, 0); }

INLINE __m128i low_bytes(__m256i words) { return _mm_packus_epi16(narrow(words), _mm_setzero_si128()); }

INLINE void emit_nvfp4(const Job *job, int64_t at, float inverse, float step) {
    __m256 weights = load8(job, at);
    Rounded rounded = round_e2m1(_mm256_mul_ps(magnitude(weights), floats(inverse)));
    if (job->values) {
        store8(job, at, _mm256_or_ps(_mm256_mul_ps(rounded.values, floats(step)), sign(weights)));
        return;
    }
    __m128i codes = low_bytes(_mm256_or_si256(rounded.codes, _mm256_srli_epi32(as_bits(sign(weights)), 28)));
    __m128i pairs = _mm_maddubs_epi16(codes, _mm_set1_epi16(0x1001));
    int32_t word = _mm_cvtsi128_si32(_mm_packus_epi16(pairs, pairs));
    memcpy(job->codes + at / 2, &word, sizeof word);
}

/* In each half: the maxima of a's neighbouring lanes, then those of b's. */
INLINE __m256 pairwise_max(__m256 a, __m256 b) {
    return _mm256_max_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
}

/* Lane i is the largest lane of v[i]. */
INLINE __m256 largest_lanes(const __m256 v[8]) {
    __m256 low = pairwise_max(pairwise_max(v[0], v[1]), pairwise_max(v[2], v[3]));
    __m256 high = pairwise_max(pairwise_max(v[4], v[5]), pairwise_max(v[6], v[7]));
    return _mm256_max_ps(_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31));
}

/* Up to eight blocks at once, so that their divisions share one vector. */
INLINE void round_nvfp4_blocks(Job job, int64_t first, int64_t count, float global_scale, uint8_t *scales) {
    __m256 amax[8];
    float inverse[8], step[8];
    for (int64_t b = 0; b < 8; b++)
        amax[b] = as_floats(running_amax(&job, (first + (b < count ? b : 0)) * NVFP4_BLOCK, NVFP4_BLOCK, ints(0)));
    __m256 sixths = _mm256_mul_ps(largest_lanes(amax), floats(1.0f / 6.0f));
    Rounded scale = round_e4m3(_mm256_mul_ps(floats(global_scale), sixths));
    __m256 divisor = _mm256_mul_ps(scale.values, floats(1.0f / global_scale));
    __m256 nonzero = _mm256_cmp_ps(divisor, floats(0.0f), _CMP_GT_OQ);
    _mm256_storeu_ps(inverse, _mm256_and_ps(_mm256_div_ps(floats(1.0f), divisor), nonzero));
    _mm256_storeu_ps(step, _mm256_div_ps(scale.values, floats(global_scale)));
    uint64_t scale_codes = (uint64_t)_mm_cvtsi128_si64(low_bytes(scale.codes));
    for (int64_t b = 0; b < count; b++) {
        scales[first + b] = (uint8_t)(scale_codes >> 8 * b);
        emit_nvfp4(&job, (first + b) * NVFP4_BLOCK, inverse[b], step[b]);
        emit_nvfp4(&job, (first + b) * NVFP4_BLOCK + 8, inverse[b], step[b]);
    }
}

INLINE void emit_fp8(const Job *job, int64_t at, float inverse, float scale) {
    __m256 weights = load8(job, at);
    Rounded rounded = round_e4m3(_mm256_mul_ps(magnitude(weights), floats(inverse)));
    if (job->values) {
        store8(job, at, _mm256_or_ps(_mm256_mul_ps(rounded.values, floats(scale)), sign(weights)));
        return;
    }
    __m256i codes = _mm256_or_si256(rounded.codes, _mm256_srli_epi32(as_bits(sign(weights)), 24));
    _mm_storel_epi64((__m128i *)(job->codes + at), low_bytes(codes));
}

/* One row of blocks, read in memory order, which is what the prefetcher follows. */
INLINE void round_fp8_band(Job job, int64_t first, int64_t rows, int64_t columns, float *scales) {
    int64_t blocks = ceil_div(columns, FP8_BLOCK);
    for (int64_t b = 0; b < blocks; b++) scales[b] = 1e-4f;
    for (int64_t at = first; at < first + rows * columns; at += columns)
        for (int64_t b = 0; b < blocks; b++) {
            int64_t width = smaller(FP8_BLOCK, columns - b * FP8_BLOCK);
            scales[b] = largest_lane(running_amax(&job, at + b * FP8_BLOCK, width, as_bits(floats(scales[b]))));
        }
    for (int64_t b = 0; b < blocks; b++) scales[b] /= 448.0f;
    for (int64_t at = first; at < first + rows * columns; at += columns)
        for (int64_t b = 0; b < blocks; b++) {
            float scale = scales[b], inverse = 1.0f / scale;
            for (int64_t column = b * FP8_BLOCK; column < smaller((b + 1) * FP8_BLOCK, columns); column += 8)
                emit_fp8(&job, at + column, inverse, scale);
        }
}

typedef struct {
    int64_t first, rows, columns;
    const float *global_scale; /* NULL for FP8. */
    void *scales;              /* NVFP4: all of them. FP8: this band's. */
} Band;

INLINE void round_band(Job job, Band band) {
    if (!band.global_scale) {
        round_fp8_band(job, band.first, band.rows, band.columns, band.scales);
        return;
    }
    float global_scale = *band.global_scale;
    int64_t block = band.first / NVFP4_BLOCK, end = block + band.rows * band.columns / NVFP4_BLOCK;
    for (; block + 8 <= end; block += 8) round_nvfp4_blocks(job, block, 8, global_scale, band.scales);
    if (block < end) round_nvfp4_blocks(job, block, end - block, global_scale, band.scales);
}

/* Training rounds bfloat16 at every step, so that case gets a copy of the loops with no choices left in them. */
static AVX2 void round_any_band(Job job, Band band) {
    if (job.dtype == BFLOAT16 && job.values) round_band((Job){job.weight, BFLOAT16, NULL, job.values}, band);
    else round_band(job, band);
}

/* Faulting in a fresh output 4 KB at a time takes as long as rounding it. */
static void prefer_huge_pages(void *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    uintptr_t huge = 2 << 20, first = ((uintptr_t)start + huge - 1) & -huge, end = ((uintptr_t)start + bytes) & -huge;
    if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
#endif
}

static AVX2 float range_amax(Job job, int64_t at, int64_t count) {
    return largest_lane(running_amax(&job, at, count, ints(0)));
}

int swe2_expert_amax(const void *weight, int64_t dtype, int64_t experts, int64_t rows, int64_t columns, float *amax,
                     int64_t threads) {
    Job job = {weight, dtype, NULL, NULL};
#pragma omp parallel for num_threads(threads) if (experts * rows * columns >= SERIAL_BELOW)
    for (int64_t expert = 0; expert < experts; expert++)
        amax[expert] = range_amax(job, expert * rows * columns, rows * columns);
    return 0;
}

/* NVFP4 if there are global scales, and FP8 if not. */
int swe2_round(const void *weight, int64_t dtype, int64_t experts, int64_t rows, int64_t columns,
               const float *global_scales, void *scales, uint8_t *codes, void *values, int64_t threads) {
    Job job = {weight, dtype, codes, values};
    int64_t bands = ceil_div(rows, FP8_BLOCK);
    if (values) prefer_huge_pages(values, experts * rows * columns * (dtype == FLOAT32 ? 4 : 2));
#pragma omp parallel for num_threads(threads) if (experts * rows * columns >= SERIAL_BELOW)
    for (int64_t band = 0; band < experts * bands; band++) {
        int64_t expert = band / bands, row = band % bands * FP8_BLOCK, height = smaller(FP8_BLOCK, rows - row);
        Band part = {(expert * rows + row) * columns, height, columns, NULL, scales};
        if (global_scales) part.global_scale = global_scales + expert;
        else part.scales = (float *)scales + band * ceil_div(columns, FP8_BLOCK);
        round_any_band(job, part);
    }
    return 0;
}
