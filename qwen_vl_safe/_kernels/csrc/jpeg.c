/* Goes through a scan one row of MCUs at a time, and holds only the latest two as samples. */
#include "jpeg.h"

#if defined(__x86_64__)

#include <stdlib.h>
#include <string.h>

#include "jpeg_huffman.h"
#include "jpeg_pixels.h"
#include "rows.h"

#define FIRST_RESTART 0xD0
#define END_OF_IMAGE 0xD9
#define MOST_SPARE_BYTES 8 /* some encoders write a few after an interval's last block */
/* Blocks wait in batches: the transform would stall on coefficients that were only just stored. */
#define BATCH 16

typedef struct {
    Huffman dc, ac;
    int16_t steps[BLOCK_VALUES], last_dc;
    ptrdiff_t across, down; /* its blocks in an MCU */
    Ring rows, upsampled;
} Plane;

typedef struct {
    const BaselineScan *scan;
    Status status;
    ptrdiff_t mcu_columns, mcu_rows, next_mcu_row, next_row;
    Plane planes[3];
    Ring sums, rgbx;
    Bytes unread;
    uint8_t *interval, *interval_end;
    Bits bits;
    Block batch[BATCH];
    int waiting;
} Work;

static bool read_tables(const Component *component, Plane *plane) {
    if (component->steps.size != BLOCK_VALUES) return false;
    for (int i = 0; i < BLOCK_VALUES; i++) plane->steps[zigzag[i]] = component->steps.data[i];
    return read_huffman(component->dc, true, &plane->dc) &&
           read_huffman(component->ac, false, &plane->ac);
}

/* Copies up to the next marker, without the 00 that follows each coded FF. Returns that marker,
 * or 0 if there is none. */
static uint8_t begin_interval(Work *work) {
    const uint8_t *from = work->unread.data, *end = from + work->unread.size;
    uint8_t *to = work->interval;
    do {
        const uint8_t *found = memchr(from, 0xFF, (size_t)(end - from));
        if (!found || end - found < 2) return 0;
        memcpy(to, from, (size_t)(found - from + 1));
        to += found - from + 1;
        from = found + 2;
    } while (from[-1] == 0);
    while (from[-1] == 0xFF && from < end) from++; /* any number of these may precede a marker */
    work->unread = (Bytes){from, end - from};
    work->interval_end = to - 1;
    memset(work->interval_end, 0, MOST_BLOCK_BYTES);
    work->bits = (Bits){.next = work->interval};
    for (int c = 0; c < 3; c++) work->planes[c].last_dc = 0;
    return from[-1];
}

static const uint8_t *first_unread_byte(const Bits *bits) { return bits->next - bits->count / 8; }

/* A run of one value at the interval's end is padding, however long it is. */
static bool has_bytes_left_over(const Work *work) {
    const uint8_t *unread = first_unread_byte(&work->bits), *end = work->interval_end;
    while (end > unread && end[-1] == work->interval_end[-1]) end--;
    return end - unread > MOST_SPARE_BYTES;
}

static bool is_end_of_image(Bytes rest) {
    return rest.size >= 2 && rest.data[0] == 0xFF && rest.data[1] == END_OF_IMAGE;
}

static bool begin_mcu(Work *work, ptrdiff_t number) {
    ptrdiff_t total = work->mcu_rows * work->mcu_columns;
    ptrdiff_t length = work->scan->restart_interval ? work->scan->restart_interval : total;
    if (number % length) return true;
    if (number && has_bytes_left_over(work)) return false;
    uint8_t marker = begin_interval(work);
    bool restarts = marker == FIRST_RESTART + number / length % 8;
    if (total - number > length) return restarts;
    /* Some cameras write a restart marker after the last interval too. */
    return marker == END_OF_IMAGE || (restarts && is_end_of_image(work->unread));
}

static bool transform_batch(Work *work) {
    bool in_range = true;
    for (int i = 0; i < work->waiting; i += 2) {
        Block *pair = work->batch + i;
        if (i + 1 == work->waiting) pair[1] = pair[0];
        in_range &= transform_two_blocks(pair, work->planes[0].rows.step);
    }
    work->waiting = 0;
    return in_range;
}

static bool take_block(Work *work, Plane *plane, uint8_t *corner) {
    Block *block = &work->batch[work->waiting++];
    block->steps = plane->steps;
    block->corner = corner;
    Bits *bits = &work->bits;
    if (!decode_block(bits, &plane->dc, &plane->ac, &plane->last_dc, block->coefficients))
        return false;
    bool overran = first_unread_byte(bits) > work->interval_end;
    return !overran && (work->waiting < BATCH || transform_batch(work));
}

static bool decode_mcu_row(Work *work, ptrdiff_t row) {
    uint8_t *tops[3];
    for (int c = 0; c < 3; c++)
        tops[c] = ring_row(&work->planes[c].rows, row * work->planes[c].down * BLOCK_SIDE);
    for (ptrdiff_t column = 0; column < work->mcu_columns; column++) {
        if (!begin_mcu(work, row * work->mcu_columns + column)) return false;
        for (int c = 0; c < 3; c++) {
            Plane *plane = &work->planes[c];
            for (ptrdiff_t y = 0; y < plane->down; y++)
                for (ptrdiff_t x = column * plane->across; x < (column + 1) * plane->across; x++)
                    if (!take_block(work, plane, tops[c] + BLOCK_SIDE * (y * plane->rows.step + x)))
                        return false;
        }
    }
    if (row == work->mcu_rows - 1 && has_bytes_left_over(work)) return false;
    return transform_batch(work);
}

static const uint8_t *chroma_row(const Work *work, const Plane *plane, ptrdiff_t y) {
    const BaselineScan *scan = work->scan;
    ptrdiff_t near = y / scan->down;
    if (scan->across == 1) return ring_row(&plane->rows, near);
    ptrdiff_t far = y % 2 ? smaller(near + 1, (scan->height - 1) / 2) : larger(near - 1, 0);
    upsample_row(ring_row(&plane->rows, near), scan->down == 2 ? ring_row(&plane->rows, far) : NULL,
                 (scan->width + 1) / 2, (uint16_t *)work->sums.first, plane->upsampled.first);
    return plane->upsampled.first;
}

/* A Feed. Once it has declined, the rows are black. */
static void next_row(void *state, uint8_t *rgbx) {
    Work *work = state;
    const Plane *planes = work->planes;
    ptrdiff_t y = work->next_row++;
    /* The last row of an MCU needs the chroma below it. */
    ptrdiff_t needed = smaller((y + 1) / (work->scan->down * BLOCK_SIDE), work->mcu_rows - 1);
    while (work->status == DONE && work->next_mcu_row <= needed)
        if (!decode_mcu_row(work, work->next_mcu_row++)) work->status = DECLINED;
    if (work->status != DONE) {
        memset(rgbx, 0, 4 * (size_t)work->scan->width);
        return;
    }
    const uint8_t *ycc[3] = {ring_row(&planes[0].rows, y), chroma_row(work, &planes[1], y),
                             chroma_row(work, &planes[2], y)};
    ycc_to_rgbx(ycc, rgbx, work->scan->width);
}

static Status at_own_size(Work *work, const Picture *target) {
    for (ptrdiff_t y = 0; y < target->height && work->status == DONE; y++) {
        uint8_t *out = target->data + y * target->row_step;
        next_row(work, is_rgbx(target) ? out : work->rgbx.first);
        if (!is_rgbx(target)) rgbx_to_rgb(work->rgbx.first, out, target->width);
    }
    return work->status;
}

/* The last window ends at the last row, so the whole scan is checked. */
static Status resized(Work *work, const Picture *target, bool down_first) {
    Feed feed = {next_row, work};
    Picture source = {.height = work->scan->height, .width = work->scan->width, .feed = &feed};
    Band whole = {0, source.height, 0, target->height};
    Status status = resize_as_pillow(avx2_loops(), &source, target, whole, down_first);
    return status == DONE ? work->status : status;
}

static Status run(Work *work, const Picture *target, bool down_first) {
    const BaselineScan *scan = work->scan;
    for (int c = 0; c < 3; c++) {
        Plane *plane = &work->planes[c];
        if (!plane->rows.first || !plane->upsampled.first) return OUT_OF_MEMORY;
        if (!read_tables(&scan->components[c], plane)) return DECLINED;
    }
    if (!work->sums.first || !work->rgbx.first || !work->interval) return OUT_OF_MEMORY;
    bool resizes = target->height != scan->height || target->width != scan->width;
    return resizes ? resized(work, target, down_first) : at_own_size(work, target);
}

Status decode_jpeg(const BaselineScan *scan, const Picture *target, bool down_first) {
    /* libjpeg does not smooth chroma that is only one or two samples wide. */
    if (!avx2_loops() || scan->width <= 4) return DECLINED;
    Work *work = calloc(1, sizeof(Work));
    if (!work) return OUT_OF_MEMORY;
    ptrdiff_t mcu_width = scan->across * BLOCK_SIDE, mcu_height = scan->down * BLOCK_SIDE;
    ptrdiff_t row_bytes = round_up(scan->width, mcu_width) + VECTOR_BYTES;
    work->scan = scan;
    work->status = DONE;
    work->mcu_columns = round_up(scan->width, mcu_width) / mcu_width;
    work->mcu_rows = round_up(scan->height, mcu_height) / mcu_height;
    work->unread = scan->data;
    work->interval = malloc((size_t)scan->data.size + MOST_BLOCK_BYTES);
    work->sums = new_ring(1, 2 * row_bytes);
    work->rgbx = new_ring(1, 4 * row_bytes);
    for (int c = 0; c < 3; c++) {
        Plane *plane = &work->planes[c];
        plane->across = c ? 1 : scan->across;
        plane->down = c ? 1 : scan->down;
        plane->rows = new_ring(2 * plane->down * BLOCK_SIDE, row_bytes);
        plane->upsampled = new_ring(1, row_bytes);
    }
    Status status = run(work, target, down_first);
    for (int c = 0; c < 3; c++) {
        free(work->planes[c].rows.allocation);
        free(work->planes[c].upsampled.allocation);
    }
    free(work->sums.allocation);
    free(work->rgbx.allocation);
    free(work->interval);
    free(work);
    return status;
}

#else

Status decode_jpeg(const BaselineScan *scan, const Picture *target, bool down_first) {
    (void)scan, (void)target, (void)down_first;
    return DECLINED;
}

#endif
