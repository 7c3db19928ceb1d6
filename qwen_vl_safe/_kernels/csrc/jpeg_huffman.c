#include "jpeg_huffman.h"

#if defined(__x86_64__)

#include <string.h>

#include "avx2.h"

/* Runs that lead out of the block, so that one test ends the loop and its place tells why. */
#define BAD_CODE BLOCK_VALUES
#define END_OF_BLOCK (2 * BLOCK_VALUES)
#define SIXTEEN_ZEROS 0xF0
#define LARGEST_DC_SIZE 11

/* Past the block's end there are zeros: the DC's place, which is written last. */
const uint8_t zigzag[256] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
                             12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
                             35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
                             58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

static Symbol symbol_for(int byte, int code_length, bool is_dc) {
    int size = byte & 15;
    bool ends_block = !is_dc && size == 0 && byte != SIXTEEN_ZEROS;
    return (Symbol){(uint8_t)(code_length + size), (uint8_t)size,
                    (uint8_t)(ends_block ? END_OF_BLOCK : byte >> 4), 0};
}

bool read_huffman(Bytes table, bool is_dc, Huffman *huffman) {
    ptrdiff_t symbols = table.size - HUFFMAN_LENGTHS;
    if (symbols < 0 || symbols > 256) return false;
    memset(huffman->lookup, 0, sizeof huffman->lookup);
    int code = 0, index = 0;
    for (int length = 1; length <= HUFFMAN_LENGTHS; length++, code *= 2) {
        int count = table.data[length - 1], spare_bits = LOOKUP_BITS - length;
        if (index + count > symbols || code + count >= 1 << length) return false;
        huffman->first_code[length] = code - index;
        huffman->code_end[length] = code + count;
        for (; count > 0; count--, index++, code++) {
            int byte = table.data[HUFFMAN_LENGTHS + index];
            if (is_dc && byte > LARGEST_DC_SIZE) return false;
            Symbol symbol = huffman->symbols[index] = symbol_for(byte, length, is_dc);
            for (int i = 0; spare_bits >= 0 && i < 1 << spare_bits; i++)
                huffman->lookup[(code << spare_bits) + i] = symbol;
        }
    }
    return true;
}

INLINE Symbol long_symbol(const Huffman *huffman, uint64_t ahead) {
    for (int length = LOOKUP_BITS + 1; length <= HUFFMAN_LENGTHS; length++) {
        int32_t code = (int32_t)(ahead >> (64 - length));
        if (code < huffman->code_end[length])
            return huffman->symbols[code - huffman->first_code[length]];
    }
    return (Symbol){.length = 1, .run = BAD_CODE};
}

/* Leaves 56 bits or more, without a branch. */
INLINE void refill(Bits *bits) {
    uint64_t bytes;
    memcpy(&bytes, bits->next, sizeof bytes);
    bits->ahead |= __builtin_bswap64(bytes) >> bits->count;
    bits->next += (63 - bits->count) >> 3;
    bits->count |= 56;
}

/* Returns the symbol's value, and adds its run to `place`. */
INLINE int take_symbol(Bits *bits, const Huffman *huffman, size_t *place) {
    /* Enough bits are left from the last time, so the lookup need not wait for the refill. */
    const Symbol *symbol = &huffman->lookup[bits->ahead >> (64 - LOOKUP_BITS)];
    refill(bits);
    Symbol found;
    if (__builtin_expect(symbol->length == 0, 0)) {
        found = long_symbol(huffman, bits->ahead);
        symbol = &found;
    }
    uint64_t length = symbol->length;
    int all_ones = (int)_bzhi_u32(~0u, symbol->size);
    int value = (int)(bits->ahead >> (64 - length)) & all_ones;
    bits->ahead <<= length;
    bits->count -= length;
    *place += symbol->run;
    return 2 * value > all_ones ? value : value - all_ones; /* a leading 0 means negative */
}

WITH_AVX2 bool decode_block(Bits *shared, const Huffman *dc, const Huffman *ac, int16_t *last_dc,
                            int16_t block[BLOCK_VALUES]) {
    Bits bits = *shared; /* a copy, which stays in registers */
    size_t place = 1;
    if (bits.count == 0) refill(&bits);
    int mean = *last_dc + take_symbol(&bits, dc, &place);
    for (; place < BLOCK_VALUES; place++) {
        int value = take_symbol(&bits, ac, &place);
        block[zigzag[place]] = (int16_t)value;
    }
    block[0] = *last_dc = (int16_t)mean;
    *shared = bits;
    return mean == *last_dc && (place == BLOCK_VALUES || place > END_OF_BLOCK);
}

#endif
