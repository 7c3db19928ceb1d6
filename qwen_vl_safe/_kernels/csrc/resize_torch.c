/* Rows are resized across into a ring of floats, just before the pass down needs them. */
#include <stdlib.h>

#include "rows.h"

typedef struct {
    const Loops *loops;
    const Picture *source, *target;
    int unfused_block;
    ptrdiff_t plane; /* floats from one channel to the next in a row of the ring */
    Axis across, down;
    Reader reader;
    Ring columns, ring;
    const uint8_t **window_rows;
} Work;

/* These two add rows to the ring from row `top` on, and return how many. */
static ptrdiff_t add_resized_strip(Work *work, ptrdiff_t top) {
    const uint8_t *rows[STRIP];
    uint8_t *out[STRIP];
    read_strip(&work->reader, top, rows);
    for (int i = 0; i < STRIP; i++) out[i] = ring_row(&work->ring, top + i);
    for (ptrdiff_t output = 0; output < work->across.outputs;) {
        Stretch stretch = stretch_from(&work->across, output, rows, &work->columns, out);
        work->loops->float_across(&stretch, work->plane, work->unfused_block);
        output = stretch.output_end;
    }
    return STRIP;
}

static ptrdiff_t add_unchanged_row(Work *work, ptrdiff_t top) {
    const uint8_t *rgbx = read_row(&work->reader, top);
    uint8_t *row = ring_row(&work->ring, top);
    uint8_t *planes[3] = {row, row + 4 * work->plane, row + 8 * work->plane};
    work->loops->rgbx_to_floats(rgbx, planes, 0, work->source->width);
    return 1;
}

static void resize(Work *work, Finish finish) {
    const Picture *target = work->target;
    for (ptrdiff_t y = 0, next = 0; y < target->height; y++) {
        const Window *window = &work->down.windows[y];
        while (next < window_end(window))
            next += (work->across.resizes ? add_resized_strip : add_unchanged_row)(work, next);
        for (ptrdiff_t tap = 0; tap < window->taps; tap++)
            work->window_rows[tap] = ring_row(&work->ring, window->first + tap);
        for (int channel = 0; channel < 3; channel++) {
            uint8_t *out = target->data + y * target->row_step + channel * target->channel_step;
            work->loops->float_down(work->window_rows, channel * work->plane, window,
                                    work->unfused_block, finish, out, 0, target->width);
        }
    }
    work->loops->flush();
}

static Status run(Work *work, Finish finish) {
    if (!work->across.windows || !work->down.windows) return OUT_OF_MEMORY;
    work->columns = new_columns(&work->across);
    work->reader = new_reader(work->loops, work->source, STRIP);
    work->ring = new_ring(work->down.most_taps + (work->across.resizes ? STRIP - 1 : 0),
                          3 * work->plane * (ptrdiff_t)sizeof(float));
    work->window_rows = malloc((size_t)work->down.most_taps * sizeof(uint8_t *));
    if (!work->columns.first || !work->reader.converted.first || !work->ring.first ||
        !work->window_rows)
        return OUT_OF_MEMORY;
    resize(work, finish);
    return DONE;
}

Status resize_as_torch(const Loops *loops, const Picture *source, const Picture *target,
                       int unfused_block, bool rounded) {
    bool fuses = unfused_block != 1;
    Work work = {
        .loops = loops,
        .source = source,
        .target = target,
        .unfused_block = unfused_block,
        .plane = round_up(target->width, 2 * STRIP),
        .across = torch_axis(source->width, target->width, fuses),
        .down = torch_axis(source->height, target->height, fuses),
    };
    Finish floats = rounded ? TO_WHOLE_FLOATS : TO_UNROUNDED_FLOATS;
    Status status = run(&work, target->is_float ? floats : TO_BYTES);
    free(work.across.windows);
    free(work.down.windows);
    free(work.columns.allocation);
    free(work.reader.converted.allocation);
    free(work.ring.allocation);
    free(work.window_rows);
    return status;
}
