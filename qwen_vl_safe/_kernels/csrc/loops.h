/* The inner loops. Each instruction set gives the same bits.
 *
 * The pass down suits vectors: neighbouring values share their weights. The pass across does not,
 * so a strip of eight rows is turned on its side, and each row then takes one lane of a vector:
 *
 *     a0 a1 a2 a3 ...             Column 0: red a0 b0 ... h0, green a0 ... h0, blue a0 ... h0
 *     b0 b1 b2 b3 ...     ->      Column 1: red a1 b1 ... h1, green a1 ... h1, blue a1 ... h1
 *     ...                         ...
 *     h0 h1 h2 h3 ...
 */
#ifndef LOOPS_H
#define LOOPS_H

#include "windows.h"

#define STRIP 8

typedef union {
    float real[3 * STRIP];
    int32_t fixed[3 * STRIP]; /* in whatever form the instruction set multiplies best */
} Column;

/* Some neighbouring outputs of the pass across, for one strip. */
typedef struct {
    const uint8_t *const *rows; /* STRIP rows of RGBX */
    ptrdiff_t first_input, input_end;
    Column *columns; /* room for those inputs and most_taps more, rounded up to STRIP */
    const Window *windows;
    ptrdiff_t first_output, output_end, most_taps;
    uint8_t *const *out; /* STRIP rows, with room for a multiple of STRIP outputs */
} Stretch;

typedef enum { TO_BYTES, TO_WHOLE_FLOATS, TO_UNROUNDED_FLOATS } Finish;

/* Those with `from` and `to` do that part of a row, so that one can finish what another began. */
struct Loops {
    const char *name;

    void (*rgb_to_rgbx)(const uint8_t *rgb, uint8_t *rgbx, ptrdiff_t from, ptrdiff_t to);
    void (*planes_to_rgbx)(const uint8_t *red, ptrdiff_t plane, uint8_t *rgbx, ptrdiff_t from,
                           ptrdiff_t to);
    void (*rgbx_to_bytes)(const uint8_t *rgbx, uint8_t *const planes[3], ptrdiff_t from,
                          ptrdiff_t to);
    void (*rgbx_to_floats)(const uint8_t *rgbx, uint8_t *const planes[3], ptrdiff_t from,
                           ptrdiff_t to);

    /* These write RGBX. The pass down counts in bytes. */
    void (*fixed_across)(const Stretch *stretch);
    void (*fixed_down)(const uint8_t *const *rows, const Window *window, uint8_t *out,
                       ptrdiff_t from, ptrdiff_t to);

    /* A row of floats is three planes, `plane` floats apart. The pass down does one of them. */
    void (*float_across)(const Stretch *stretch, ptrdiff_t plane, int unfused_block);
    void (*float_down)(const uint8_t *const *rows, ptrdiff_t offset, const Window *window,
                       int unfused_block, Finish finish, uint8_t *out, ptrdiff_t from,
                       ptrdiff_t to);

    /* Makes what was written past the cache visible to other threads. */
    void (*flush)(void);
};

/* The taps before this one are multiplied and then added; the rest are fused. */
static inline ptrdiff_t first_fused_tap(const Window *window, int unfused_block) {
    return unfused_block ? 1 + ((window->taps - 1) & -(ptrdiff_t)unfused_block) : 1;
}

#endif
