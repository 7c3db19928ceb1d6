/* A video frame's YUV to planar RGB, with the arithmetic of swscale's x86 code. */
#ifndef YUV_H
#define YUV_H

#include "kernels.h"

#define YUV_LEAST_WIDTH 16

/* Chroma has half the width and half the height, both of which are even. */
typedef struct {
    const uint8_t *planes[3];
    ptrdiff_t row_steps[3];
    short black;                                             /* in luma */
    short luma, v_to_red, u_to_green, v_to_green, u_to_blue; /* factors, with 13 bits of fraction */
} Yuv;

/* It declines on a processor without AVX2. */
Status yuv_to_rgb(const Yuv *source, const Picture *target);

#endif
