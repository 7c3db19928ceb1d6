/* Normalises and reorders in one pass, writing the output from front to back. A table is as fast
 * in scalar code as with vector gathers, so one version serves every instruction set.
 *
 * The output is eight times the size of an image, and writing it takes most of the time. It goes
 * past the cache where that is possible, which saves reading each line before it is overwritten. */
#include <string.h>

#include "windows.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define PREFETCH_BYTES 128 /* too many rows are read in turn for the hardware to follow */
#define MOST_STREAMED_SIDE 16

typedef struct {
    const Picture *first_frame;
    ptrdiff_t frames, frame_step;
    const float *table;
    PatchShape shape;
} Work;

#ifdef __SSE2__
/* Two rows at a time, since an even side then gives whole vectors. */
INLINE void stream_squares(const uint8_t *corner, ptrdiff_t row_step, ptrdiff_t pixel_step,
                           ptrdiff_t side, const float *table, ptrdiff_t copies, float *out) {
    __m128 square[MOST_STREAMED_SIDE * MOST_STREAMED_SIDE / 4], *next = square;
    for (ptrdiff_t y = 0; y < side; y += 2) {
        const uint8_t *rows[2] = {corner + y * row_step, corner + (y + 1) * row_step};
        __builtin_prefetch((const void *)((uintptr_t)rows[0] + PREFETCH_BYTES));
        __builtin_prefetch((const void *)((uintptr_t)rows[1] + PREFETCH_BYTES));
#define VALUE(n) table[rows[(n) / side][(n) % side * pixel_step]]
#pragma GCC unroll 8
        for (ptrdiff_t n = 0; n < 2 * side; n += 4, next++, out += 4) {
            *next = _mm_setr_ps(VALUE(n), VALUE(n + 1), VALUE(n + 2), VALUE(n + 3));
            _mm_stream_ps(out, *next);
        }
#undef VALUE
    }
    for (ptrdiff_t copy = 1; copy < copies; copy++)
        for (const __m128 *each = square; each < next; each++, out += 4) _mm_stream_ps(out, *each);
}
#endif

/* One channel of one patch of one frame, `copies` times over. */
static void write_squares(const Picture *frame, const uint8_t *corner, ptrdiff_t side,
                          const float *restrict table, ptrdiff_t copies, float *restrict out) {
    const ptrdiff_t row_step = frame->row_step, pixel_step = frame->pixel_step, area = side * side;
#ifdef __SSE2__
/* With the usual shapes as constants it is twice as fast. */
#define STREAM_IF(SIDE, STEP)                                                                      \
    if (side == SIDE && pixel_step == STEP && (uintptr_t)out % 16 == 0) {                          \
        stream_squares(corner, row_step, STEP, SIDE, table, copies, out);                          \
        return;                                                                                    \
    }
    STREAM_IF(16, 1)
    STREAM_IF(16, 3)
    STREAM_IF(16, 4)
    STREAM_IF(14, 1)
    STREAM_IF(14, 3)
    STREAM_IF(14, 4)
#undef STREAM_IF
#endif
    for (ptrdiff_t y = 0; y < side; y++) {
        const uint8_t *row = corner + y * row_step;
        __builtin_prefetch((const void *)((uintptr_t)row + PREFETCH_BYTES));
#pragma GCC unroll 16
        for (ptrdiff_t x = 0; x < side; x++) out[y * side + x] = table[row[x * pixel_step]];
    }
    for (ptrdiff_t copy = 1; copy < copies; copy++)
        memcpy(out + copy * area, out, (size_t)area * sizeof(float));
}

/* Returns where the next patch goes. */
static float *write_patch(const Work *work, ptrdiff_t time, ptrdiff_t top, ptrdiff_t left,
                          float *out) {
    const Picture *frame = work->first_frame;
    const ptrdiff_t side = work->shape.side, end = time + work->shape.depth;
    const uint8_t *corner = frame->data + top * frame->row_step + left * frame->pixel_step;
    for (int channel = 0; channel < 3; channel++)
        for (ptrdiff_t t = time; t < end && t < work->frames; t++) {
            const ptrdiff_t copies = t == work->frames - 1 ? end - t : 1;
            write_squares(frame, corner + t * work->frame_step + channel * frame->channel_step,
                          side, work->table + 256 * channel, copies, out);
            out += copies * side * side;
        }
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
#ifdef __SSE2__
    _mm_sfence(); /* so that other threads see what went past the cache */
#endif
}
