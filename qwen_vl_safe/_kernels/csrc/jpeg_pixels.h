/* From coefficients to RGBX, with the arithmetic of libjpeg-turbo's default settings. */
#ifndef JPEG_PIXELS_H
#define JPEG_PIXELS_H

#include "jpeg.h"

#define VECTOR_BYTES 32 /* rows of samples need this much room past their end */

typedef struct {
    int16_t coefficients[BLOCK_VALUES];
    const int16_t *steps; /* of quantisation */
    uint8_t *corner;      /* where its samples go */
} Block;

/* The inverse cosine transform. It leaves the coefficients zero for the next use.
 *
 * False for values larger than a picture can have, which each libjpeg overflows in its own way. */
bool transform_two_blocks(Block blocks[2], ptrdiff_t row_step);

/* Doubles a row of chroma in width. Each new sample is 3/4 of the nearest and 1/4 of the next.
 *
 * Unless it is NULL, `far` is weighed in likewise, to double the height. `sums` is room to work. */
void upsample_row(const uint8_t *near, const uint8_t *far, ptrdiff_t count, uint16_t *sums,
                  uint8_t *out);

void ycc_to_rgbx(const uint8_t *const ycc[3], uint8_t *rgbx, ptrdiff_t width);

void rgbx_to_rgb(const uint8_t *rgbx, uint8_t *rgb, ptrdiff_t width);

#endif
