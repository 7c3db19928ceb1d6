/* Normalises and reorders in one pass, writing the output from front to back. A table is as fast
 * in scalar code as with vector gathers, so one version serves every instruction set. */
#include <string.h>

#include "windows.h"

#define INLINE static inline __attribute__((always_inline))
#define PREFETCH_BYTES 128 /* too many rows are read in turn for the hardware to follow */

typedef struct {
    const Picture *first_frame;
    ptrdiff_t frames, frame_step;
    const float *table;
    PatchShape shape;
} Work;

INLINE void look_up_rows(const uint8_t *corner, ptrdiff_t row_step, ptrdiff_t pixel_step,
                         ptrdiff_t side, const float *restrict table, float *restrict out) {
    for (ptrdiff_t y = 0; y < side; y++) {
        const uint8_t *row = corner + y * row_step;
        __builtin_prefetch((const void *)((uintptr_t)row + PREFETCH_BYTES));
#pragma GCC unroll 16
        for (ptrdiff_t x = 0; x < side; x++) out[y * side + x] = table[row[x * pixel_step]];
    }
}

/* One channel of one patch of one frame. With the usual shapes as constants it is twice as fast. */
static void look_up_square(const Picture *frame, const uint8_t *corner, ptrdiff_t side,
                           const float *restrict table, float *restrict out) {
    ptrdiff_t row_step = frame->row_step, pixel_step = frame->pixel_step;
    if (side == 16 && pixel_step == 1)
        look_up_rows(corner, row_step, 1, 16, table, out);
    else if (side == 16 && pixel_step == 4)
        look_up_rows(corner, row_step, 4, 16, table, out);
    else if (side == 14 && pixel_step == 1)
        look_up_rows(corner, row_step, 1, 14, table, out);
    else if (side == 14 && pixel_step == 4)
        look_up_rows(corner, row_step, 4, 14, table, out);
    else
        look_up_rows(corner, row_step, pixel_step, side, table, out);
}

/* Returns where the next patch goes. */
static float *write_patch(const Work *work, ptrdiff_t time, ptrdiff_t top, ptrdiff_t left,
                          float *out) {
    const Picture *frame = work->first_frame;
    const ptrdiff_t side = work->shape.side, area = side * side;
    const uint8_t *corner = frame->data + top * frame->row_step + left * frame->pixel_step;
    for (int channel = 0; channel < 3; channel++)
        for (ptrdiff_t t = time; t < time + work->shape.depth; t++, out += area)
            if (t < work->frames)
                look_up_square(frame, corner + t * work->frame_step + channel * frame->channel_step,
                               side, work->table + 256 * channel, out);
            else
                memcpy(out, out - area, (size_t)area * sizeof(float));
    return out;
}

void write_patches(const Picture *first_frame, ptrdiff_t frames, ptrdiff_t frame_step,
                   const float *table, PatchShape shape, float *out) {
    const Work work = {first_frame, frames, frame_step, table, shape};
    const ptrdiff_t block = shape.side * shape.merge;
    for (ptrdiff_t time = 0; time < frames; time += shape.depth)
        for (ptrdiff_t top = 0; top < first_frame->height; top += block)
            for (ptrdiff_t left = 0; left < first_frame->width; left += block)
                for (ptrdiff_t y = top; y < top + block; y += shape.side)
                    for (ptrdiff_t x = left; x < left + block; x += shape.side)
                        out = write_patch(&work, time, y, x, out);
}
