/* The kernels, but for jpeg.h. They know nothing of Python, and trust their arguments: module.c
 * checks them.
 *
 * A resize makes each output pixel a weighted sum of nearby input pixels, in two passes: across
 * each row, and down each column.
 *
 *   window   the run of inputs that one output reads along an axis
 *   tap      one of those inputs, with its weight
 *   RGBX     four bytes a pixel, of which the last means nothing; Pillow stores RGB so
 *   planar   each channel is a picture of its own, as in torch's tensors
 *
 * The gains below are on one core of a 2.0 GHz Xeon, with AVX2.
 */
#ifndef KERNELS_H
#define KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Makes a picture's rows as RGBX, from the top down, so that it need never be in memory whole. */
typedef struct {
    void (*next_row)(void *state, uint8_t *rgbx);
    void *state;
} Feed;

/* Steps are in bytes. A source is 8-bit, with any steps. A target is RGBX or planar. */
typedef struct {
    uint8_t *data;
    ptrdiff_t height, width, channels;
    ptrdiff_t row_step, pixel_step, channel_step;
    bool is_float;
    const Feed *feed; /* in place of the data and steps, for a source of resize_as_pillow */
} Picture;

/* Where a source and its target lie in two taller pictures that are resized a band at a time. */
typedef struct {
    ptrdiff_t source_top, source_height;
    ptrdiff_t target_top, target_height;
} Band;

/* A model reads squares of `side` pixels, `depth` frames deep, in blocks of merge x merge. */
typedef struct {
    ptrdiff_t side, merge, depth;
} PatchShape;

typedef enum { DONE, OUT_OF_MEMORY, BAND_TOO_SHORT, DECLINED } Status;

/* The inner loops, written once for each instruction set: see loops.h. */
typedef struct Loops Loops;
extern const Loops portable_loops;
const Loops *avx2_loops(void); /* NULL where the processor lacks AVX2 */

/* Pillow's bicubic resize: 22-bit weights, and a rounding to 8 bits after each pass.
 * It is 6 times as fast as Pillow, from 1080p to 560p. */
Status resize_as_pillow(const Loops *loops, const Picture *source, const Picture *target, Band band,
                        bool down_first);

/* torch's antialiased bicubic resize in floats, across and then down, into a planar target.
 * It is 7 times as fast as torch, from 1080p to 560p.
 *
 * Its last bits depend on which multiply-adds torch's compiler fused. After a window's first tap,
 * whole blocks of `unfused_block` taps are multiplied and then added, and the rest are fused. So 1
 * fuses nothing; 0 stands for fusing everything. */
Status resize_as_torch(const Loops *loops, const Picture *source, const Picture *target,
                       int unfused_block, bool rounded);

/* Maps each value through table[channel][256] and writes it in the order
 * time, block row, block column, patch row, patch column, channel, depth, pixel row, pixel column.
 * The last frame is repeated to fill the last patch's depth.
 * It is 3 to 4 times as fast as converting, normalising and permuting in torch. */
void write_patches(const Picture *first_frame, ptrdiff_t frames, ptrdiff_t frame_step,
                   const float *table, PatchShape shape, float *out);

/* Groups of four digits to three bytes each. False if any character is no digit.
 * It is 10 times as fast as binascii, which also holds the GIL. */
bool decode_base64(const uint8_t *text, ptrdiff_t groups, uint8_t *out);

#endif
