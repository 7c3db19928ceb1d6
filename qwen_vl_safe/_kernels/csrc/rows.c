#include "rows.h"

#include <stdlib.h>
#include <string.h>

#define CACHE_LINE 64
#define GATHERED_ROWS 16 /* of a turned picture, which share a cache line in each column */
#define PREFETCHED_COLUMNS 8
#define STRETCH_OUTPUTS (8 * STRIP) /* few enough for their columns to stay in the first cache */

bool is_rgbx(const Picture *picture) {
    return picture->channels == 4 && picture->pixel_step == 4 && picture->channel_step == 1;
}

Reader new_reader(const Loops *loops, const Picture *source, ptrdiff_t rows_held) {
    ptrdiff_t row_bytes = is_rgbx(source) ? 0 : 4 * source->width;
    return (Reader){loops, source, new_ring(rows_held + GATHERED_ROWS, row_bytes), 0};
}

static inline void copy_pixel(uint8_t *rgbx, const uint8_t *red, ptrdiff_t channel_step) {
    const uint8_t pixel[4] = {red[0], red[channel_step], red[2 * channel_step], 0};
    memcpy(rgbx, pixel, 4);
}

/* Goes column by column, since in a turned picture it is the rows that are neighbours in memory. */
static inline void gather_rows(const Reader *reader, ptrdiff_t top, ptrdiff_t count,
                               ptrdiff_t channels, ptrdiff_t channel_step) {
    const Picture source = *reader->source;
    uint8_t *out[GATHERED_ROWS];
    for (ptrdiff_t i = 0; i < count; i++) out[i] = ring_row(&reader->converted, top + i);
    for (ptrdiff_t x = 0; x < source.width; x++) {
        const uint8_t *column = source.data + top * source.row_step + x * source.pixel_step;
        uintptr_t ahead = (uintptr_t)column + PREFETCHED_COLUMNS * (uintptr_t)source.pixel_step;
        __builtin_prefetch((const void *)ahead);
        __builtin_prefetch((const void *)(ahead + (uintptr_t)((count - 1) * source.row_step)));
#pragma GCC unroll 4
        for (ptrdiff_t i = 0; i < count; i++)
            if (channels == 4)
                memcpy(out[i] + 4 * x, column + i * source.row_step, 4);
            else
                copy_pixel(out[i] + 4 * x, column + i * source.row_step, channel_step);
    }
}

/* Returns how many rows it converted. Constant arguments give each usual layout its own loop. */
static ptrdiff_t convert_rows(const Reader *reader, ptrdiff_t top) {
    const Picture *source = reader->source;
    const uint8_t *row = source->data + top * source->row_step;
    uint8_t *out = ring_row(&reader->converted, top);
    if (source->pixel_step == 3 && source->channel_step == 1) {
        reader->loops->rgb_to_rgbx(row, out, 0, source->width);
        return 1;
    }
    if (source->pixel_step == 1) {
        reader->loops->planes_to_rgbx(row, source->channel_step, out, 0, source->width);
        return 1;
    }
    ptrdiff_t count = smaller(GATHERED_ROWS, source->height - top);
    if (source->channel_step != 1)
        gather_rows(reader, top, count, 3, source->channel_step);
    else if (source->channels == 3)
        gather_rows(reader, top, count, 3, 1);
    else
        gather_rows(reader, top, count, 4, 1);
    return count;
}

const uint8_t *read_row(Reader *reader, ptrdiff_t y) {
    if (is_rgbx(reader->source)) return reader->source->data + y * reader->source->row_step;
    const Feed *feed = reader->source->feed;
    while (feed && y >= reader->next)
        feed->next_row(feed->state, ring_row(&reader->converted, reader->next++));
    if (y >= reader->next) reader->next = y + convert_rows(reader, y);
    return ring_row(&reader->converted, y);
}

void read_strip(Reader *reader, ptrdiff_t top, const uint8_t *rows[STRIP]) {
    for (int i = 0; i < STRIP; i++)
        rows[i] = read_row(reader, smaller(top + i, reader->source->height - 1));
}

void write_row(const Loops *loops, const Picture *target, ptrdiff_t y, const uint8_t *rgbx) {
    uint8_t *row = target->data + y * target->row_step;
    uint8_t *planes[3] = {row, row + target->channel_step, row + 2 * target->channel_step};
    if (target->is_float)
        loops->rgbx_to_floats(rgbx, planes, 0, target->width);
    else if (!is_rgbx(target))
        loops->rgbx_to_bytes(rgbx, planes, 0, target->width);
    else if (row != rgbx)
        memcpy(row, rgbx, 4 * (size_t)target->width);
}

Ring new_ring(ptrdiff_t count, ptrdiff_t row_bytes) {
    /* An odd number of lines apart, so that the rows do not compete for one set of the cache. */
    ptrdiff_t step = round_up(row_bytes, CACHE_LINE) | CACHE_LINE;
    uint8_t *allocation = malloc((size_t)count * (size_t)step + CACHE_LINE);
    if (!allocation) return (Ring){0};
    return (Ring){allocation, allocation + -(uintptr_t)allocation % CACHE_LINE, count, step};
}

Stretch stretch_from(const Axis *across, ptrdiff_t output, const uint8_t *const *rows,
                     const Ring *columns, uint8_t *const *out) {
    ptrdiff_t output_end = smaller(output + STRETCH_OUTPUTS, across->outputs);
    ptrdiff_t first_input = across->windows[output].first;
    ptrdiff_t inputs = window_end(&across->windows[output_end - 1]) - first_input;
    ptrdiff_t row_end = window_end(&across->windows[across->outputs - 1]);
    return (Stretch){
        .rows = rows,
        .first_input = first_input,
        .input_end = smaller(first_input + round_up(inputs, STRIP / 2), row_end),
        .columns = (Column *)columns->first,
        .windows = across->windows,
        .first_output = output,
        .output_end = output_end,
        .most_taps = across->most_taps,
        .out = out,
    };
}

Ring new_columns(const Axis *across) {
    ptrdiff_t widest = 0;
    for (ptrdiff_t output = 0; output < across->outputs; output += STRETCH_OUTPUTS) {
        Stretch stretch = stretch_from(across, output, NULL, &(Ring){0}, NULL);
        widest = larger(widest, stretch.input_end - stretch.first_input);
    }
    return new_ring(1, round_up(widest + across->most_taps, STRIP) * (ptrdiff_t)sizeof(Column));
}
