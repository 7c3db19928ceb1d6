/* Plain C, in shapes that compilers turn into vector code: short loops of a fixed length. */
#include <math.h>
#include <string.h>

#include "loops.h"

#define LANES (3 * STRIP)
#define RUN 32 /* values that the pass down sums at once, in registers */
#define INLINE static inline __attribute__((always_inline))

static void rgb_to_rgbx(const uint8_t *restrict rgb, uint8_t *restrict rgbx, ptrdiff_t from,
                        ptrdiff_t to) {
    for (ptrdiff_t x = from; x < to; x++) {
        for (int channel = 0; channel < 3; channel++) rgbx[4 * x + channel] = rgb[3 * x + channel];
        rgbx[4 * x + 3] = 0;
    }
}

static void planes_to_rgbx(const uint8_t *restrict red, ptrdiff_t plane, uint8_t *restrict rgbx,
                           ptrdiff_t from, ptrdiff_t to) {
    for (ptrdiff_t x = from; x < to; x++) {
        const uint8_t pixel[4] = {red[x], red[x + plane], red[x + 2 * plane], 0};
        memcpy(rgbx + 4 * x, pixel, 4);
    }
}

static void rgbx_to_bytes(const uint8_t *restrict rgbx, uint8_t *const planes[3], ptrdiff_t from,
                          ptrdiff_t to) {
    uint8_t *red = planes[0], *green = planes[1], *blue = planes[2];
    for (ptrdiff_t x = from; x < to; x++) {
        red[x] = rgbx[4 * x];
        green[x] = rgbx[4 * x + 1];
        blue[x] = rgbx[4 * x + 2];
    }
}

static void rgbx_to_floats(const uint8_t *restrict rgbx, uint8_t *const planes[3], ptrdiff_t from,
                           ptrdiff_t to) {
    float *red = (float *)planes[0], *green = (float *)planes[1], *blue = (float *)planes[2];
    for (ptrdiff_t x = from; x < to; x++) {
        red[x] = rgbx[4 * x];
        green[x] = rgbx[4 * x + 1];
        blue[x] = rgbx[4 * x + 2];
    }
}

INLINE void turn_strip(const Stretch *stretch, bool to_floats) {
    Column *restrict column = stretch->columns;
    for (ptrdiff_t x = stretch->first_input; x < stretch->input_end; x++, column++) {
        uint32_t pixels[STRIP];
        for (int row = 0; row < STRIP; row++) {
            const uint8_t *p = stretch->rows[row] + 4 * x;
            pixels[row] = p[0] | p[1] << 8 | p[2] << 16 | (uint32_t)p[3] << 24;
        }
        for (int channel = 0; channel < 3; channel++)
            for (int row = 0; row < STRIP; row++) {
                int32_t value = pixels[row] >> 8 * channel & 255;
                if (to_floats)
                    column->real[channel * STRIP + row] = (float)value;
                else
                    column->fixed[channel * STRIP + row] = value;
            }
    }
}

INLINE uint8_t fixed_to_byte(int32_t sum) {
    int32_t value = sum >> FIXED_BITS;
    return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
}

static void fixed_across(const Stretch *stretch) {
    turn_strip(stretch, false);
    for (ptrdiff_t x = stretch->first_output; x < stretch->output_end; x++) {
        const Window *window = &stretch->windows[x];
        const Column *columns = stretch->columns + (window->first - stretch->first_input);
        int32_t sums[LANES];
        uint8_t pixels[STRIP][4] = {{0}};
        for (int i = 0; i < LANES; i++) sums[i] = FIXED_HALF;
        for (ptrdiff_t tap = 0; tap < window->taps; tap++)
            for (int i = 0; i < LANES; i++)
                sums[i] += columns[tap].fixed[i] * window->weights[tap].fixed;
        for (int row = 0; row < STRIP; row++)
            for (int channel = 0; channel < 3; channel++)
                pixels[row][channel] = fixed_to_byte(sums[channel * STRIP + row]);
        for (int row = 0; row < STRIP; row++) memcpy(stretch->out[row] + 4 * x, pixels[row], 4);
    }
}

INLINE void fixed_run_down(const uint8_t *const *rows, const Window *window, uint8_t *out,
                           ptrdiff_t x, int length) {
    int32_t sums[RUN];
    for (int i = 0; i < length; i++) sums[i] = FIXED_HALF;
    for (ptrdiff_t tap = 0; tap < window->taps; tap++)
        for (int i = 0; i < length; i++) sums[i] += rows[tap][x + i] * window->weights[tap].fixed;
    for (int i = 0; i < length; i++) out[x + i] = fixed_to_byte(sums[i]);
}

static void fixed_down(const uint8_t *const *rows, const Window *window, uint8_t *out,
                       ptrdiff_t from, ptrdiff_t to) {
    for (; from + RUN <= to; from += RUN) fixed_run_down(rows, window, out, from, RUN);
    for (; from < to; from++) fixed_run_down(rows, window, out, from, 1);
}

INLINE void add_tap(float *restrict sums, const float *restrict values, float weight, bool fused,
                    int length) {
    for (int i = 0; i < length; i++)
        sums[i] = fused ? fmaf(values[i], weight, sums[i]) : sums[i] + values[i] * weight;
}

static void float_across(const Stretch *stretch, ptrdiff_t plane, int unfused_block) {
    turn_strip(stretch, true);
    for (ptrdiff_t x = stretch->first_output; x < stretch->output_end; x++) {
        const Window *window = &stretch->windows[x];
        const Column *columns = stretch->columns + (window->first - stretch->first_input);
        float sums[LANES];
        ptrdiff_t tap = 1;
        for (int i = 0; i < LANES; i++) sums[i] = columns[0].real[i] * window->weights[0].real;
        for (; tap < first_fused_tap(window, unfused_block); tap++)
            add_tap(sums, columns[tap].real, window->weights[tap].real, false, LANES);
        for (; tap < window->taps; tap++)
            add_tap(sums, columns[tap].real, window->weights[tap].real, true, LANES);
        for (int row = 0; row < STRIP; row++)
            for (int channel = 0; channel < 3; channel++)
                ((float *)stretch->out[row])[channel * plane + x] = sums[channel * STRIP + row];
    }
}

/* To the nearest of 0 to 255, and a half to the even one. Floats from 2^23 on are whole. */
INLINE float whole(float value) {
    value = (value + 0x1.8p23f) - 0x1.8p23f;
    value = value > 0 ? value : 0;
    return value < 255 ? value : 255;
}

INLINE void float_run_down(const uint8_t *const *rows, ptrdiff_t offset, const Window *window,
                           int unfused_block, Finish finish, uint8_t *out, ptrdiff_t x,
                           int length) {
    const Weight *weights = window->weights;
    float sums[RUN];
    ptrdiff_t tap = 1, at = offset + x;
    for (int i = 0; i < length; i++) sums[i] = ((const float *)rows[0])[at + i] * weights[0].real;
    for (; tap < first_fused_tap(window, unfused_block); tap++)
        add_tap(sums, (const float *)rows[tap] + at, weights[tap].real, false, length);
    for (; tap < window->taps; tap++)
        add_tap(sums, (const float *)rows[tap] + at, weights[tap].real, true, length);
    if (finish == TO_BYTES)
        for (int i = 0; i < length; i++) out[x + i] = (uint8_t)(int32_t)whole(sums[i]);
    else if (finish == TO_WHOLE_FLOATS)
        for (int i = 0; i < length; i++) ((float *)out)[x + i] = whole(sums[i]);
    else
        for (int i = 0; i < length; i++) ((float *)out)[x + i] = sums[i];
}

static void float_down(const uint8_t *const *rows, ptrdiff_t offset, const Window *window,
                       int unfused_block, Finish finish, uint8_t *out, ptrdiff_t from,
                       ptrdiff_t to) {
    for (; from + RUN <= to; from += RUN)
        float_run_down(rows, offset, window, unfused_block, finish, out, from, RUN);
    for (; from < to; from++)
        float_run_down(rows, offset, window, unfused_block, finish, out, from, 1);
}

static void flush(void) {}

const Loops portable_loops = {
    .name = "portable",
    .rgb_to_rgbx = rgb_to_rgbx,
    .planes_to_rgbx = planes_to_rgbx,
    .rgbx_to_bytes = rgbx_to_bytes,
    .rgbx_to_floats = rgbx_to_floats,
    .fixed_across = fixed_across,
    .fixed_down = fixed_down,
    .float_across = float_across,
    .float_down = float_down,
    .flush = flush,
};
