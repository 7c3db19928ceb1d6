/* libFuzzer's target for the JPEG kernel. fuzz_seeds.py writes its first inputs:
 *
 *     |Sizes|nine tables, each after two bytes of length|the scan, to the file's end|
 *
 * Every piece gets an allocation of its exact size, so that the sanitizer sees any access past it.
 */
#include <stdlib.h>
#include <string.h>

#include "jpeg.h"

#define TABLES 9

/* Each side is one less than the picture's, so that any byte is valid. */
typedef struct {
    uint8_t height, width, resized_height, resized_width;
    uint8_t sampling, restart_interval, down_first;
} Sizes;

static Bytes take(Bytes *input, ptrdiff_t size) {
    size = size < input->size ? size : input->size;
    Bytes piece = {memcpy(malloc((size_t)size), input->data, (size_t)size), size};
    *input = (Bytes){input->data + size, input->size - size};
    return piece;
}

static Bytes take_table(Bytes *input) {
    if (input->size < 2) return take(input, 0);
    ptrdiff_t size = input->data[0] << 8 | input->data[1];
    *input = (Bytes){input->data + 2, input->size - 2};
    return take(input, size);
}

static Status decode(const BaselineScan *scan, ptrdiff_t height, ptrdiff_t width,
                     ptrdiff_t channels, bool down_first) {
    uint8_t *pixels = malloc((size_t)(height * width * channels));
    Picture target = {pixels, height, width, channels, width * channels, channels, 1, false, NULL};
    Status status = decode_jpeg(scan, &target, down_first);
    free(pixels);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Sizes sizes;
    if (size < sizeof sizes) return 0;
    memcpy(&sizes, data, sizeof sizes);
    Bytes input = {data + sizeof sizes, (ptrdiff_t)(size - sizeof sizes)}, tables[TABLES];
    BaselineScan scan = {.height = sizes.height + 1,
                         .width = sizes.width + 1,
                         .across = sizes.sampling % 3 > 0 ? 2 : 1,
                         .down = sizes.sampling % 3 > 1 ? 2 : 1,
                         .restart_interval = sizes.restart_interval};
    for (int i = 0; i < TABLES; i++) tables[i] = take_table(&input);
    for (int c = 0; c < 3; c++)
        scan.components[c] = (Component){tables[3 * c], tables[3 * c + 1], tables[3 * c + 2]};
    scan.data = take(&input, input.size);

    /* Whether a file is damaged must not depend on the size that is asked for. */
    Status whole = decode(&scan, scan.height, scan.width, 3, false);
    Status resized =
        decode(&scan, sizes.resized_height + 1, sizes.resized_width + 1, 4, sizes.down_first & 1);
    if (whole != resized) abort();

    for (int i = 0; i < TABLES; i++) free((void *)tables[i].data);
    free((void *)scan.data.data);
    return 0;
}
