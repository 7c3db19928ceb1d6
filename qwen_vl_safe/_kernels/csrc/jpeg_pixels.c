#include "jpeg_pixels.h"

#if defined(__x86_64__)

#include <string.h>

#include "avx2.h"

#define COSINE_BITS 13
#define SPARE_BITS 2    /* kept between the two passes */
#define LARGEST_BITS 13 /* of a value that goes into a pass */

/* 16-bit numbers from two vectors, side by side, for one multiply-add to weigh. */
typedef struct {
    __m256i halves[2];
} Pairs;

INLINE Pairs paired(__m256i a, __m256i b) {
    return (Pairs){{_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)}};
}

INLINE __m256i weighed(__m256i pairs, int16_t a, int16_t b) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((int)((uint32_t)b << 16 | (uint16_t)a)));
}

/* Eight rows of frequencies to eight of samples. libjpeg's "slow" factorisation rounds only at its
 * end, so its rounded factors, multiplied out, give these weights. Row 7 - i mirrors row i. */
INLINE void transform_down(__m256i rows[BLOCK_SIDE], int shift) {
    static const int16_t weights[4][BLOCK_SIDE] = {
        {8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260},
        {8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436},
        {8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633},
        {8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363},
    };
    const Pairs p04 = paired(rows[0], rows[4]), p26 = paired(rows[2], rows[6]);
    const Pairs p13 = paired(rows[1], rows[3]), p57 = paired(rows[5], rows[7]);
    const __m256i half = _mm256_set1_epi32(1 << (shift - 1));
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        const int16_t *w = weights[i];
        __m256i upper[2], lower[2];
        for (int h = 0; h < 2; h++) {
            __m256i even =
                _mm256_add_epi32(_mm256_add_epi32(weighed(p04.halves[h], w[0], w[4]), half),
                                 weighed(p26.halves[h], w[2], w[6]));
            __m256i odd = _mm256_add_epi32(weighed(p13.halves[h], w[1], w[3]),
                                           weighed(p57.halves[h], w[5], w[7]));
            upper[h] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), shift);
            lower[h] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), shift);
        }
        rows[i] = _mm256_packs_epi32(upper[0], upper[1]);
        rows[7 - i] = _mm256_packs_epi32(lower[0], lower[1]);
    }
}

/* Transposes the 8 x 8 values of 16 bits in each half of eight vectors. */
INLINE void transpose(__m256i v[BLOCK_SIDE]) {
    for (int round = 0; round < 3; round++) {
        Pairs zipped[4];
        for (int i = 0; i < 4; i++) zipped[i] = paired(v[i], v[i + 4]);
        for (int i = 0; i < BLOCK_SIDE; i++) v[i] = zipped[i / 2].halves[i % 2];
    }
}

INLINE bool are_in_range(const __m256i rows[BLOCK_SIDE]) {
    __m256i bits = _mm256_abs_epi16(rows[0]);
    for (int i = 1; i < BLOCK_SIDE; i++) bits = _mm256_or_si256(bits, _mm256_abs_epi16(rows[i]));
    return _mm256_testz_si256(bits, _mm256_set1_epi16(-(1 << LARGEST_BITS)));
}

INLINE void store_two_rows(__m128i samples, uint8_t *upper, ptrdiff_t row_step) {
    _mm_storel_epi64((void *)upper, samples);
    _mm_storel_epi64((void *)(upper + row_step), _mm_unpackhi_epi64(samples, samples));
}

WITH_AVX2 bool transform_two_blocks(Block blocks[2], ptrdiff_t row_step) {
    __m256i rows[BLOCK_SIDE];
    for (int i = 0, at = 0; i < BLOCK_SIDE; i++, at += BLOCK_SIDE)
        rows[i] = _mm256_mullo_epi16(
            load_halves(blocks[0].coefficients + at, blocks[1].coefficients + at),
            load_halves(blocks[0].steps + at, blocks[1].steps + at));
    for (int i = 0; i < 8; i++) store(blocks[i / 4].coefficients + i % 4 * 16, (__m256i){0});
    bool in_range = are_in_range(rows);
    transform_down(rows, COSINE_BITS - SPARE_BITS);
    in_range &= are_in_range(rows);
    transpose(rows);
    transform_down(rows, COSINE_BITS + SPARE_BITS + 3);
    transpose(rows);
    uint8_t *first = blocks[0].corner, *second = blocks[1].corner;
    for (int i = 0; i < BLOCK_SIDE; i += 2) {
        __m256i samples =
            _mm256_xor_si256(_mm256_packs_epi16(rows[i], rows[i + 1]), _mm256_set1_epi8(-128));
        store_two_rows(_mm256_castsi256_si128(samples), first + i * row_step, row_step);
        store_two_rows(_mm256_extracti128_si256(samples, 1), second + i * row_step, row_step);
    }
    return in_range;
}

WITH_AVX2 void upsample_row(const uint8_t *restrict near, const uint8_t *restrict far,
                            ptrdiff_t count, uint16_t *restrict sums, uint8_t *restrict out) {
    /* Left and right round differently, so that the errors cancel. */
    const uint16_t left_half = far ? 8 : 4, right_half = far ? 7 : 8;
    for (ptrdiff_t x = 0; x < count; x++)
        sums[x + 1] = (uint16_t)(3 * near[x] + (far ? far : near)[x]);
    sums[0] = sums[1];
    sums[count + 1] = sums[count];
    for (ptrdiff_t x = 0; x < count; x++) {
        uint16_t left = (uint16_t)(3 * sums[x + 1] + sums[x] + left_half) >> 4;
        uint16_t right = (uint16_t)(3 * sums[x + 1] + sums[x + 2] + right_half) >> 4;
        uint16_t both = (uint16_t)(left | right << 8);
        memcpy(out + 2 * x, &both, sizeof both);
    }
}

/* libjpeg's factors have 16 bits. These shorter ones round alike for every value of chroma. */
INLINE void convert_sixteen(const uint8_t *const ycc[3], ptrdiff_t x, uint8_t *rgbx) {
    const __m256i grey = _mm256_set1_epi16(128), y = widened(ycc[0] + x);
    const __m256i cb = _mm256_sub_epi16(widened(ycc[1] + x), grey);
    const __m256i cr = _mm256_sub_epi16(widened(ycc[2] + x), grey);
    __m256i red = _mm256_mulhrs_epi16(_mm256_add_epi16(cr, cr), _mm256_set1_epi16(22971));
    __m256i blue = _mm256_mulhrs_epi16(_mm256_add_epi16(cb, cb), _mm256_set1_epi16(29033));
    Pairs chroma = paired(cb, cr);
    for (int h = 0; h < 2; h++) {
        __m256i sum = weighed(chroma.halves[h], -22554, 65536 - 46802);
        chroma.halves[h] = _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(32768)), 16);
    }
    __m256i green = _mm256_sub_epi16(_mm256_packs_epi32(chroma.halves[0], chroma.halves[1]), cr);
    __m256i rb = _mm256_packus_epi16(_mm256_add_epi16(y, red), _mm256_add_epi16(y, blue));
    __m256i gx = _mm256_packus_epi16(_mm256_add_epi16(y, green), _mm256_set1_epi16(255));
    Pairs pixels = paired(_mm256_unpacklo_epi8(rb, gx), _mm256_unpackhi_epi8(rb, gx));
    store(rgbx, _mm256_permute2x128_si256(pixels.halves[0], pixels.halves[1], 0x20));
    store(rgbx + 32, _mm256_permute2x128_si256(pixels.halves[0], pixels.halves[1], 0x31));
}

WITH_AVX2 void ycc_to_rgbx(const uint8_t *const shared[3], uint8_t *rgbx, ptrdiff_t width) {
    const uint8_t *const ycc[3] = {shared[0], shared[1], shared[2]}; /* stores cannot alias these */
    ptrdiff_t x = 0;
    for (; x + 16 <= width; x += 16) convert_sixteen(ycc, x, rgbx + 4 * x);
    uint8_t rest[4 * 16];
    convert_sixteen(ycc, x, rest);
    memcpy(rgbx + 4 * x, rest, (size_t)(4 * (width - x)));
}

WITH_AVX2 void rgbx_to_rgb(const uint8_t *rgbx, uint8_t *rgb, ptrdiff_t width) {
    const __m128i colours = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
    ptrdiff_t x = 0;
    for (; x + 6 <= width; x += 4) /* a store spills into two more pixels */
        _mm_storeu_si128((void *)(rgb + 3 * x),
                         _mm_shuffle_epi8(_mm_loadu_si128((const void *)(rgbx + 4 * x)), colours));
    for (; x < width; x++) memcpy(rgb + 3 * x, rgbx + 4 * x, 3);
}

#endif
