/* What the two resizes share: rows in and out of pictures, and the few rows between the passes. */
#ifndef ROWS_H
#define ROWS_H

#include "loops.h"

/* Row y as RGBX: in place if it is stored so, and otherwise converted into `spare`. */
const uint8_t *read_row(const Loops *loops, const Picture *source, ptrdiff_t y, uint8_t *spare);
void write_row(const Loops *loops, const Picture *target, ptrdiff_t y, const uint8_t *rgbx);
bool is_rgbx(const Picture *picture);

/* The latest rows of a taller picture. They stay in the cache, where a whole picture would not. */
typedef struct {
    void *allocation; /* NULL if memory ran out; else for free() */
    uint8_t *first;
    ptrdiff_t count, step;
} Ring;

Ring new_ring(ptrdiff_t count, ptrdiff_t row_bytes);

static inline uint8_t *ring_row(const Ring *ring, ptrdiff_t y) {
    return ring->first + y % ring->count * ring->step;
}

/* Room for the columns of an axis's widest stretch, as the one row of a ring. */
Ring new_columns(const Axis *across);

/* The stretch that starts at an output. The next one starts at its output_end. */
Stretch stretch_from(const Axis *across, ptrdiff_t output, const uint8_t *const *rows,
                     const Ring *columns, uint8_t *const *out);

static inline ptrdiff_t round_up(ptrdiff_t value, ptrdiff_t unit) {
    return (value + unit - 1) / unit * unit;
}

#endif
