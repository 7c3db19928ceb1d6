/* For functions that use AVX2 in a build for any x86-64. The caller checks the processor. */
#ifndef AVX2_H
#define AVX2_H

#include <immintrin.h>

#define WITH_AVX2 __attribute__((target("avx2,fma,bmi,bmi2")))
#define AVX2 static WITH_AVX2
#define INLINE AVX2 inline __attribute__((always_inline))

INLINE __m256i load(const void *from) { return _mm256_loadu_si256(from); }
INLINE void store(void *to, __m256i vector) { _mm256_storeu_si256(to, vector); }

INLINE __m256i load_halves(const void *low, const void *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(low)),
                                   _mm_loadu_si128(high), 1);
}

/* Sixteen bytes as 16-bit numbers. */
INLINE __m256i widened(const void *bytes) { return _mm256_cvtepu8_epi16(_mm_loadu_si128(bytes)); }

#endif
