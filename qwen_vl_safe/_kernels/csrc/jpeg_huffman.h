/* From a scan's bits to the coefficients of its blocks.
 *
 * A symbol is a Huffman code that stands for a run of zeros and a size, and then that many bits:
 *
 *     |code|bits|code|bits|code|bits|...|end of block|
 *      DC        AC        AC
 */
#ifndef JPEG_HUFFMAN_H
#define JPEG_HUFFMAN_H

#include "jpeg.h"

#define LOOKUP_BITS 11
/* No block reads further than this: 31 bits a symbol, and the reader's own lead. */
#define MOST_BLOCK_BYTES (4 * BLOCK_VALUES + 16)

typedef struct {
    uint8_t length; /* of the code and its bits; 0 in the lookup if the code is too long for it */
    uint8_t size, run, unused;
} Symbol;

typedef struct {
    Symbol lookup[1 << LOOKUP_BITS];
    Symbol symbols[256];
    int32_t code_end[HUFFMAN_LENGTHS + 1];   /* by length: the first code that is not in use */
    int32_t first_code[HUFFMAN_LENGTHS + 1]; /* by length: the code that symbols[0] would have */
} Huffman;

typedef struct {
    const uint8_t *next;
    uint64_t ahead; /* the coming bits, from the top down */
    uint64_t count; /* of those that `next` has passed */
} Bits;

/* False if the table is malformed. */
bool read_huffman(Bytes table, bool is_dc, Huffman *huffman);

/* Fills a block of zeros. False if the bits are no block. MOST_BLOCK_BYTES must be readable. */
bool decode_block(Bits *bits, const Huffman *dc, const Huffman *ac, int16_t *last_dc,
                  int16_t block[BLOCK_VALUES]);

/* Where each coefficient of the zigzag order lies in its block. */
extern const uint8_t zigzag[256];

#endif
