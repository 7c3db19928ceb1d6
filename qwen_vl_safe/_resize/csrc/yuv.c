#include "yuv.h"

#if defined(__x86_64__)

#include "avx2.h"

/* Keeping the top 16 bits of a product drops the factor's 13, and these 3. */
INLINE __m256i centred(__m256i samples, short centre) {
    return _mm256_slli_epi16(_mm256_sub_epi16(samples, _mm256_set1_epi16(centre)), 3);
}

INLINE __m256i times(__m256i values, short factor) {
    return _mm256_mulhi_epi16(values, _mm256_set1_epi16(factor));
}

INLINE __m256i chroma_for_sixteen(const uint8_t *chroma) {
    __m128i eight = _mm_loadl_epi64((const void *)chroma);
    return centred(_mm256_cvtepu8_epi16(_mm_unpacklo_epi8(eight, eight)), 128);
}

INLINE void store_clipped(uint8_t *to, __m256i values) {
    __m128i low = _mm256_castsi256_si128(values), high = _mm256_extracti128_si256(values, 1);
    _mm_storeu_si128((void *)to, _mm_packus_epi16(low, high));
}

/* The arguments are copies, which the stores cannot alias. */
AVX2 void convert(const Yuv source, const Picture target) {
    for (ptrdiff_t row = 0; row < target.height; row++) {
        const uint8_t *luma = source.planes[0] + row * source.row_steps[0];
        const uint8_t *us = source.planes[1] + row / 2 * source.row_steps[1];
        const uint8_t *vs = source.planes[2] + row / 2 * source.row_steps[2];
        for (ptrdiff_t x = 0; x < target.width; x += 16) {
            if (x + 16 > target.width) x = target.width - 16; /* the last sixteen overlap */
            __m256i y = times(centred(widened(luma + x), source.black), source.luma);
            __m256i u = chroma_for_sixteen(us + x / 2), v = chroma_for_sixteen(vs + x / 2);
            __m256i green =
                _mm256_add_epi16(times(u, source.u_to_green), times(v, source.v_to_green));
            uint8_t *red = target.data + row * target.row_step + x;
            store_clipped(red, _mm256_add_epi16(y, times(v, source.v_to_red)));
            store_clipped(red + target.channel_step, _mm256_add_epi16(y, green));
            store_clipped(red + 2 * target.channel_step,
                          _mm256_add_epi16(y, times(u, source.u_to_blue)));
        }
    }
}

Status yuv_to_rgb(const Yuv *source, const Picture *target) {
    if (!avx2_loops()) return DECLINED;
    convert(*source, *target);
    return DONE;
}

#else

Status yuv_to_rgb(const Yuv *source, const Picture *target) {
    (void)source, (void)target;
    return DECLINED;
}

#endif
