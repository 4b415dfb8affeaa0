/* What both kernels share. Only functions marked AVX2 use it, so the library loads on any x86-64 processor. */
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define INLINE static inline __attribute__((always_inline)) AVX2

enum { NVFP4_BLOCK = 16, FP8_BLOCK = 128 };

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE __m256 floats(float value) { return _mm256_set1_ps(value); }
INLINE __m256i ints(int32_t value) { return _mm256_set1_epi32(value); }
INLINE __m256i as_bits(__m256 values) { return _mm256_castps_si256(values); }
INLINE __m256 as_floats(__m256i bits) { return _mm256_castsi256_ps(bits); }
