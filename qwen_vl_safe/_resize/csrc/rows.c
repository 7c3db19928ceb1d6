#include "rows.h"

#include <stdlib.h>
#include <string.h>

#define CACHE_LINE 64
#define STRETCH_OUTPUTS (8 * STRIP) /* few enough for their columns to stay in the first cache */

bool is_rgbx(const Picture *picture) {
    return picture->channels == 4 && picture->pixel_step == 4 && picture->channel_step == 1;
}

const uint8_t *read_row(const Loops *loops, const Picture *source, ptrdiff_t y, uint8_t *spare) {
    const uint8_t *row = source->data + y * source->row_step;
    const ptrdiff_t width = source->width, step = source->pixel_step, next = source->channel_step;
    if (is_rgbx(source)) return row;
    if (step == 3 && next == 1) {
        loops->rgb_to_rgbx(row, spare, 0, width);
        return spare;
    }
    if (source->channels == 4 && next == 1) { /* RGBX that is turned or mirrored */
        for (ptrdiff_t x = 0; x < width; x++) memcpy(spare + 4 * x, row + x * step, 4);
        return spare;
    }
    for (ptrdiff_t x = 0; x < width; x++) {
        const uint8_t *red = row + x * step;
        const uint8_t pixel[4] = {red[0], red[next], red[2 * next], 0};
        memcpy(spare + 4 * x, pixel, 4);
    }
    return spare;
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
        .out = out,
    };
}

Ring new_columns(const Axis *across) {
    ptrdiff_t widest = 0;
    for (ptrdiff_t output = 0; output < across->outputs; output += STRETCH_OUTPUTS) {
        Stretch stretch = stretch_from(across, output, NULL, &(Ring){0}, NULL);
        widest = larger(widest, stretch.input_end - stretch.first_input);
    }
    return new_ring(1, round_up(widest, STRIP) * (ptrdiff_t)sizeof(Column));
}
