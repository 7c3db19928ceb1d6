/* What the two resizes share: rows in and out of pictures, and the few rows between the passes. */
#ifndef ROWS_H
#define ROWS_H

#include "loops.h"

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

/* Gives a source's rows as RGBX: in place if they are stored so, and otherwise converted. */
typedef struct {
    const Loops *loops;
    const Picture *source;
    Ring converted;
    ptrdiff_t next;
} Reader;

/* Rows are read from the top down. The latest `rows_held` stay valid, and may be read again. */
Reader new_reader(const Loops *loops, const Picture *source, ptrdiff_t rows_held);
const uint8_t *read_row(Reader *reader, ptrdiff_t y);

/* Past the source's end, its last row is repeated. */
void read_strip(Reader *reader, ptrdiff_t top, const uint8_t *rows[STRIP]);

/* Room for the columns of an axis's widest stretch, as the one row of a ring. */
Ring new_columns(const Axis *across);

/* The stretch that starts at an output. The next one starts at its output_end. */
Stretch stretch_from(const Axis *across, ptrdiff_t output, const uint8_t *const *rows,
                     const Ring *columns, uint8_t *const *out);

static inline ptrdiff_t round_up(ptrdiff_t value, ptrdiff_t unit) {
    return (value + unit - 1) / unit * unit;
}

#endif
