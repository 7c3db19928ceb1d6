#include "kernels.h"

#define NO_DIGIT (1u << 24)

static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

bool decode_base64(const uint8_t *restrict text, ptrdiff_t groups, uint8_t *restrict out) {
    uint32_t values[4][256], seen = 0; /* by a digit's place in its group */
    for (int place = 0; place < 4; place++) {
        for (int byte = 0; byte < 256; byte++) values[place][byte] = NO_DIGIT;
        for (uint32_t i = 0; i < 64; i++) values[place][(int)digits[i]] = i << (18 - 6 * place);
    }
    for (; groups > 0; groups--, text += 4, out += 3) {
        uint32_t bits =
            values[0][text[0]] | values[1][text[1]] | values[2][text[2]] | values[3][text[3]];
        out[0] = (uint8_t)(bits >> 16);
        out[1] = (uint8_t)(bits >> 8);
        out[2] = (uint8_t)bits;
        seen |= bits;
    }
    return seen < NO_DIGIT;
}
