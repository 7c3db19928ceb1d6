/* Patches of one image by arithmetic, which vectorises where a table does not. */
#ifndef IMAGE_PATCHES_H
#define IMAGE_PATCHES_H

#include "kernels.h"

/* A channel's value v becomes (v - mean) / deviation, each step rounded to a float. */
typedef struct {
    float mean, deviation;
} Normalisation;

/* As write_patches of one frame. Declines without AVX2, for a picture that is not RGBX, for a side
 * that is odd or over 32, and for an output that is not aligned to 16 bytes. */
Status write_image_patches(const Picture *image, const Normalisation channels[3], PatchShape shape,
                           float *out);

#endif
