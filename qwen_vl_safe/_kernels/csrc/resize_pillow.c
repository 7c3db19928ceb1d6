/* Pillow's resize is integer arithmetic, so only the order of the two passes affects its bits. */
#include <stdlib.h>

#include "rows.h"

typedef struct {
    const Loops *loops;
    const Picture *source, *target;
    ptrdiff_t source_top;
    Axis across, down;
    Reader reader;
    Ring columns;
    Ring strip; /* rows that have been resized down */
    Ring ring;  /* rows that have been resized across */
    const uint8_t **window_rows;
} Work;

static void pass_across(const Work *work, const uint8_t *const *rows, uint8_t *const *out) {
    for (ptrdiff_t output = 0; output < work->across.outputs;) {
        Stretch stretch = stretch_from(&work->across, output, rows, &work->columns, out);
        work->loops->fixed_across(&stretch);
        output = stretch.output_end;
    }
}

/* Sums work->window_rows into `out`, unless the height stays. Returns where the result is. */
static const uint8_t *pass_down(const Work *work, ptrdiff_t y, ptrdiff_t width, uint8_t *out) {
    if (!work->down.resizes) return work->window_rows[0];
    work->loops->fixed_down(work->window_rows, &work->down.windows[y], out, 0, 4 * width);
    return out;
}

/* Where to make a finished row: in the target itself, if that saves a copy. */
static uint8_t *place_for(const Work *work, ptrdiff_t y) {
    const Picture *target = work->target;
    return is_rgbx(target) ? target->data + y * target->row_step : ring_row(&work->strip, 0);
}

static void across_then_down(Work *work) {
    ptrdiff_t next = work->down.windows[0].first - work->source_top;
    for (ptrdiff_t y = 0; y < work->target->height; y++) {
        const Window *window = &work->down.windows[y];
        ptrdiff_t first = window->first - work->source_top;
        for (; next < first + window->taps; next += STRIP) {
            const uint8_t *rows[STRIP];
            uint8_t *out[STRIP];
            read_strip(&work->reader, next, rows);
            for (int i = 0; i < STRIP; i++) out[i] = ring_row(&work->ring, next + i);
            pass_across(work, rows, out);
        }
        for (ptrdiff_t tap = 0; tap < window->taps; tap++)
            work->window_rows[tap] = ring_row(&work->ring, first + tap);
        const uint8_t *row = pass_down(work, y, work->target->width, place_for(work, y));
        write_row(work->loops, work->target, y, row);
    }
}

static void read_window(Work *work, ptrdiff_t y) {
    const Window *window = &work->down.windows[y];
    for (ptrdiff_t tap = 0; tap < window->taps; tap++)
        work->window_rows[tap] = read_row(&work->reader, window->first - work->source_top + tap);
}

static void down_only(Work *work) {
    for (ptrdiff_t y = 0; y < work->target->height; y++) {
        read_window(work, y);
        const uint8_t *row = pass_down(work, y, work->target->width, place_for(work, y));
        write_row(work->loops, work->target, y, row);
    }
}

static void down_then_across(Work *work) {
    for (ptrdiff_t top = 0; top < work->target->height; top += STRIP) {
        ptrdiff_t count = smaller(STRIP, work->target->height - top);
        const uint8_t *rows[STRIP];
        uint8_t *out[STRIP];
        for (ptrdiff_t i = 0; i < count; i++) {
            read_window(work, top + i);
            rows[i] = pass_down(work, top + i, work->source->width, ring_row(&work->strip, i));
        }
        for (ptrdiff_t i = count; i < STRIP; i++) rows[i] = rows[0];
        for (ptrdiff_t i = 0; i < STRIP; i++) out[i] = ring_row(&work->ring, i);
        pass_across(work, rows, out);
        for (ptrdiff_t i = 0; i < count; i++) write_row(work->loops, work->target, top + i, out[i]);
    }
}

static Status run(Work *work, bool down_first) {
    if (!work->across.windows || !work->down.windows) return OUT_OF_MEMORY;
    const Window *first = work->down.windows, *last = first + work->down.outputs - 1;
    if (first->first < work->source_top ||
        window_end(last) > work->source_top + work->source->height)
        return BAND_TOO_SHORT;

    bool across_first = work->across.resizes && !(down_first && work->down.resizes);
    ptrdiff_t most_taps = work->down.most_taps;
    ptrdiff_t row_bytes = 4 * round_up(work->target->width, STRIP);
    work->reader = new_reader(work->loops, work->source, across_first ? STRIP : most_taps);
    work->columns = new_columns(&work->across);
    work->strip = new_ring(STRIP, 4 * larger(work->source->width, work->target->width));
    work->ring = new_ring(across_first ? most_taps + STRIP : STRIP, row_bytes);
    work->window_rows = malloc((size_t)most_taps * sizeof(uint8_t *));
    if (!work->reader.converted.first || !work->columns.first || !work->strip.first ||
        !work->ring.first || !work->window_rows)
        return OUT_OF_MEMORY;

    if (across_first)
        across_then_down(work);
    else if (work->across.resizes)
        down_then_across(work);
    else
        down_only(work);
    return DONE;
}

Status resize_as_pillow(const Loops *loops, const Picture *source, const Picture *target, Band band,
                        bool down_first) {
    Work work = {
        .loops = loops,
        .source = source,
        .target = target,
        .source_top = band.source_top,
        .across = pillow_axis(source->width, target->width, 0, target->width),
        .down =
            pillow_axis(band.source_height, band.target_height, band.target_top, target->height),
    };
    Status status = run(&work, down_first);
    free(work.across.windows);
    free(work.down.windows);
    free(work.reader.converted.allocation);
    free(work.columns.allocation);
    free(work.strip.allocation);
    free(work.ring.allocation);
    free(work.window_rows);
    return status;
}
