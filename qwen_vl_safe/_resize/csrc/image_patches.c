#include "image_patches.h"

#if defined(__x86_64__)

#include <string.h>

#include "avx2.h"
#include "rows.h"

#define LARGEST_SIDE 32
#define PREFETCH_BYTES 128 /* too many rows are read in turn for the hardware to follow */

/* Puts a patch's rows end to end, so that the vectors need not know its side. */
INLINE void collect(const uint8_t *corner, ptrdiff_t row_step, ptrdiff_t side, uint32_t *pixels) {
    for (ptrdiff_t y = 0; y < side; y++) {
        const uint8_t *row = corner + y * row_step;
        __builtin_prefetch((const void *)((uintptr_t)row + PREFETCH_BYTES));
        memcpy(pixels + y * side, row, 4 * (size_t)side);
    }
}

/* The output is larger than the cache, so it goes straight to memory. `area` is a multiple of 4. */
INLINE void write_channel(const uint32_t *pixels, ptrdiff_t area, int channel, Normalisation by,
                          float *out) {
    const __m256 mean = _mm256_set1_ps(by.mean), deviation = _mm256_set1_ps(by.deviation);
    const __m256i shift = _mm256_set1_epi32(8 * channel), byte = _mm256_set1_epi32(255);
    for (ptrdiff_t at = 0; at < area; at += 8) {
        __m256i values = _mm256_and_si256(_mm256_srlv_epi32(load(pixels + at), shift), byte);
        __m256 result = _mm256_div_ps(_mm256_sub_ps(_mm256_cvtepi32_ps(values), mean), deviation);
        _mm_stream_ps(out + at, _mm256_castps256_ps128(result));
        if (at + 4 < area) _mm_stream_ps(out + at + 4, _mm256_extractf128_ps(result, 1));
    }
}

INLINE void write_all(const Picture *image, const Normalisation channels[3], PatchShape shape,
                      ptrdiff_t side, float *out) {
    const ptrdiff_t block = side * shape.merge, area = side * side;
    uint32_t pixels[LARGEST_SIDE * LARGEST_SIDE] = {0};
    for (ptrdiff_t top = 0; top < image->height; top += block)
        for (ptrdiff_t left = 0; left < image->width; left += block)
            for (ptrdiff_t y = top; y < top + block; y += side)
                for (ptrdiff_t x = left; x < left + block; x += side) {
                    collect(image->data + y * image->row_step + 4 * x, image->row_step, side,
                            pixels);
                    for (int channel = 0; channel < 3; channel++)
                        for (ptrdiff_t t = 0; t < shape.depth; t++, out += area)
                            write_channel(pixels, area, channel, channels[channel], out);
                }
}

/* With the usual sides as constants, the copies are inlined. */
AVX2 void write_by_side(const Picture *image, const Normalisation channels[3], PatchShape shape,
                        float *out) {
    if (shape.side == 16)
        write_all(image, channels, shape, 16, out);
    else if (shape.side == 14)
        write_all(image, channels, shape, 14, out);
    else
        write_all(image, channels, shape, shape.side, out);
    _mm_sfence();
}

Status write_image_patches(const Picture *image, const Normalisation channels[3], PatchShape shape,
                           float *out) {
    if (!avx2_loops() || !is_rgbx(image) || shape.side % 2 || shape.side > LARGEST_SIDE ||
        (uintptr_t)out % 16)
        return DECLINED;
    write_by_side(image, channels, shape, out);
    return DONE;
}

#else

Status write_image_patches(const Picture *image, const Normalisation channels[3], PatchShape shape,
                           float *out) {
    (void)image, (void)channels, (void)shape, (void)out;
    return DECLINED;
}

#endif
