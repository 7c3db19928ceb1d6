/* Which inputs each output reads along one axis, and with what weights. */
#ifndef WINDOWS_H
#define WINDOWS_H

#include "kernels.h"

#define FIXED_BITS 22
#define FIXED_HALF (1 << (FIXED_BITS - 1))

typedef union {
    float real;    /* torch's */
    int32_t fixed; /* Pillow's, of which 1 << FIXED_BITS make one */
} Weight;

/* A fixed weight as high * 256 + low, for processors that multiply 16-bit numbers faster. */
typedef struct {
    int16_t low, high;
} SplitWeight;

typedef struct {
    ptrdiff_t first, taps;
    Weight *weights;
    SplitWeight *split;  /* zeros follow, up to the axis's most_taps */
    int32_t split_start; /* for rounding, and for pixels taken as 128 less in the high halves */
} Window;

typedef struct {
    Window *windows; /* NULL if memory ran out; else one allocation, for free() */
    ptrdiff_t outputs, most_taps;
    bool resizes;
} Axis;

/* The windows of `count` outputs from `first_output` on. */
Axis pillow_axis(ptrdiff_t inputs, ptrdiff_t outputs, ptrdiff_t first_output, ptrdiff_t count);
Axis torch_axis(ptrdiff_t inputs, ptrdiff_t outputs, bool fused);

static inline ptrdiff_t window_end(const Window *window) { return window->first + window->taps; }
static inline ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t larger(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }

#endif
