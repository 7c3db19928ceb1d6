/* The loops in AVX2. What is left of a row after its whole vectors goes to the portable ones. */
#include "loops.h"

#if defined(__x86_64__)

#include <string.h>

#include "avx2.h"

#define IN_BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)
#define ZERO (-128) /* in a shuffle's pattern */
#define PAIR(at) at, ZERO, at + 1, ZERO
#define RUN 4 /* vectors that the float pass down sums at once */

/* An output in floats is far larger than the cache, so it is written straight to memory, which
 * saves reading each line first. */
INLINE void store_output(float *to, __m256 vector) {
    if ((uintptr_t)to % 16) {
        _mm256_storeu_ps(to, vector);
    } else {
        _mm_stream_ps(to, _mm256_castps256_ps128(vector));
        _mm_stream_ps(to + 4, _mm256_extractf128_ps(vector, 1));
    }
}

AVX2 void flush(void) { _mm_sfence(); }

/* Transposes the 4 x 4 values of 32 bits in each half of four vectors. */
INLINE void transpose_halves(__m256i v[4]) {
    __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpackhi_epi32(v[0], v[1]);
    __m256i c = _mm256_unpacklo_epi32(v[2], v[3]), d = _mm256_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi64(a, c);
    v[1] = _mm256_unpackhi_epi64(a, c);
    v[2] = _mm256_unpacklo_epi64(b, d);
    v[3] = _mm256_unpackhi_epi64(b, d);
}

/* Writes eight columns of a strip back as rows, from byte `at` on. */
INLINE void store_as_rows(const __m256i columns[STRIP], uint8_t *const *rows, ptrdiff_t at) {
    for (int half = 0; half < 2; half++) {
        __m256i v[4];
        for (int i = 0; i < 4; i++)
            v[i] = load_halves((const __m128i *)&columns[i] + half,
                               (const __m128i *)&columns[i + 4] + half);
        transpose_halves(v);
        for (int i = 0; i < 4; i++) store(rows[4 * half + i] + at, v[i]);
    }
}

INLINE __m256i channel_of(__m256i rgbx, char c) {
    return _mm256_shuffle_epi8(rgbx,
                               IN_BOTH_HALVES(c, ZERO, ZERO, ZERO, c + 4, ZERO, ZERO, ZERO, c + 8,
                                              ZERO, ZERO, ZERO, c + 12, ZERO, ZERO, ZERO));
}

/* Each value p as two 16-bit numbers, p and (p - 128) * 256. One multiply-add with a SplitWeight
 * then gives p * weight - 32768 * high, at twice the rate of a 32-bit multiply on Intel. */
INLINE __m256i split_channel_of(__m256i rgbx, char c) {
    __m256i twice =
        _mm256_shuffle_epi8(rgbx, IN_BOTH_HALVES(c, ZERO, ZERO, c, c + 4, ZERO, ZERO, c + 4, c + 8,
                                                 ZERO, ZERO, c + 8, c + 12, ZERO, ZERO, c + 12));
    return _mm256_xor_si256(twice, _mm256_set1_epi32(INT32_MIN));
}

/* Four vectors of 32-bit values to bytes, clamped to 0 to 255; each half holds a, b, c, d. */
INLINE __m256i narrow(__m256i a, __m256i b, __m256i c, __m256i d) {
    return _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

/* Swaps RGBX RGBX RGBX RGBX with RRRR GGGG BBBB XXXX. */
INLINE __m256i regroup(__m256i bytes) {
    return _mm256_shuffle_epi8(
        bytes, IN_BOTH_HALVES(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
}

/* Puts in order the groups of four bytes that working in halves leaves as 0 2 4 6 1 3 5 7. */
INLINE __m256i merge_halves(__m256i bytes) {
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

AVX2 void rgb_to_rgbx(const uint8_t *rgb, uint8_t *rgbx, ptrdiff_t x, ptrdiff_t to) {
    const __m256i spread =
        _mm256_setr_epi8(0, 1, 2, ZERO, 3, 4, 5, ZERO, 6, 7, 8, ZERO, 9, 10, 11, ZERO, 4, 5, 6,
                         ZERO, 7, 8, 9, ZERO, 10, 11, 12, ZERO, 13, 14, 15, ZERO);
    for (; x + 8 <= to; x += 8)
        store(rgbx + 4 * x, _mm256_shuffle_epi8(load_halves(rgb + 3 * x, rgb + 3 * x + 8), spread));
    portable_loops.rgb_to_rgbx(rgb, rgbx, x, to);
}

AVX2 void planes_to_rgbx(const uint8_t *red, ptrdiff_t plane, uint8_t *rgbx, ptrdiff_t x,
                         ptrdiff_t to) {
    for (; x + 16 <= to; x += 16) {
        __m256i green = _mm256_slli_epi16(widened(red + x + plane), 8);
        __m256i rg = _mm256_or_si256(widened(red + x), green), bx = widened(red + x + 2 * plane);
        __m256i first = _mm256_unpacklo_epi16(rg, bx), second = _mm256_unpackhi_epi16(rg, bx);
        store(rgbx + 4 * x, _mm256_permute2x128_si256(first, second, 0x20));
        store(rgbx + 4 * x + 32, _mm256_permute2x128_si256(first, second, 0x31));
    }
    portable_loops.planes_to_rgbx(red, plane, rgbx, x, to);
}

AVX2 void rgbx_to_bytes(const uint8_t *rgbx, uint8_t *const planes[3], ptrdiff_t x, ptrdiff_t to) {
    for (; x + 32 <= to; x += 32) {
        __m256i v[4];
        for (int i = 0; i < 4; i++) v[i] = regroup(load(rgbx + 4 * x + 32 * i));
        transpose_halves(v);
        for (int c = 0; c < 3; c++) store(planes[c] + x, merge_halves(v[c]));
    }
    portable_loops.rgbx_to_bytes(rgbx, planes, x, to);
}

AVX2 void rgbx_to_floats(const uint8_t *rgbx, uint8_t *const planes[3], ptrdiff_t x, ptrdiff_t to) {
    float *out[3] = {(float *)planes[0], (float *)planes[1], (float *)planes[2]};
    for (; x + 8 <= to; x += 8) {
        __m256i pixels = load(rgbx + 4 * x);
        for (int c = 0; c < 3; c++)
            _mm256_storeu_ps(out[c] + x, _mm256_cvtepi32_ps(channel_of(pixels, (char)c)));
    }
    portable_loops.rgbx_to_floats(rgbx, planes, x, to);
}

INLINE void turn_four_columns(const uint8_t *const rows[STRIP], ptrdiff_t x, Column *columns,
                              bool to_floats) {
    __m256i v[4];
    for (int i = 0; i < 4; i++) v[i] = load_halves(rows[i] + 4 * x, rows[i + 4] + 4 * x);
    transpose_halves(v);
    for (int i = 0; i < 4; i++)
        for (int c = 0; c < 3; c++)
            if (to_floats)
                _mm256_storeu_ps(columns[i].real + c * STRIP,
                                 _mm256_cvtepi32_ps(channel_of(v[i], (char)c)));
            else
                store(columns[i].fixed + c * STRIP, split_channel_of(v[i], (char)c));
}

INLINE void turn_strip(const Stretch *stretch, bool to_floats) {
    const uint8_t *rows[STRIP];
    memcpy(rows, stretch->rows, sizeof rows);
    Column *columns = stretch->columns;
    ptrdiff_t x = stretch->first_input, end = stretch->input_end;
    for (; x + 4 <= end; x += 4, columns += 4) turn_four_columns(rows, x, columns, to_floats);
    if (x < end) { /* a vector would reach past the end of the rows */
        uint8_t rest[STRIP][16] = {{0}};
        for (int row = 0; row < STRIP; row++) {
            for (ptrdiff_t i = 0; i < 3 && x + i < end; i++)
                memcpy(rest[row] + 4 * i, rows[row] + 4 * (x + i), 4);
            rows[row] = rest[row];
        }
        turn_four_columns(rows, 0, columns, to_floats);
    }
}

INLINE __m256i fixed_sum_across(const Column *columns, const Window *window, ptrdiff_t taps) {
    __m256i sums[3];
    for (int c = 0; c < 3; c++) sums[c] = _mm256_set1_epi32(window->split_start);
#pragma GCC unroll 4
    for (ptrdiff_t tap = 0; tap < taps; tap++) {
        int32_t halves;
        memcpy(&halves, &window->split[tap], sizeof halves);
        for (int c = 0; c < 3; c++) {
            __m256i values = load(columns[tap].fixed + c * STRIP);
            sums[c] =
                _mm256_add_epi32(sums[c], _mm256_madd_epi16(values, _mm256_set1_epi32(halves)));
        }
    }
    for (int c = 0; c < 3; c++) sums[c] = _mm256_srai_epi32(sums[c], FIXED_BITS);
    return regroup(narrow(sums[0], sums[1], sums[2], _mm256_setzero_si256()));
}

INLINE void fixed_outputs_across(const Stretch s, ptrdiff_t taps) {
    __m256i pixels[STRIP] = {{0}};
    for (ptrdiff_t x = s.first_output; x < s.output_end; x += STRIP) {
        for (ptrdiff_t i = 0; i < smaller(STRIP, s.output_end - x); i++) {
            const Window *window = &s.windows[x + i];
            pixels[i] = fixed_sum_across(s.columns + (window->first - s.first_input), window, taps);
        }
        store_as_rows(pixels, s.out, 4 * x);
    }
}

/* Every window counts as the longest, since a varying length costs more than taps of no weight. */
AVX2 void fixed_across(const Stretch *stretch) {
    turn_strip(stretch, false);
    if (stretch->most_taps == 4)
        fixed_outputs_across(*stretch, 4);
    else if (stretch->most_taps == 5)
        fixed_outputs_across(*stretch, 5);
    else
        fixed_outputs_across(*stretch, stretch->most_taps);
}

/* The 24 colour values of eight pixels, each beside the one below it, as 16-bit numbers. */
INLINE void pair_rows(__m256i upper, __m256i lower, __m256i pairs[3]) {
    __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
    __m256i middle = _mm256_alignr_epi8(right, left, 8);
    pairs[0] = _mm256_shuffle_epi8(left, IN_BOTH_HALVES(PAIR(0), PAIR(2), PAIR(4), PAIR(8)));
    pairs[1] = _mm256_shuffle_epi8(middle, IN_BOTH_HALVES(PAIR(2), PAIR(4), PAIR(8), PAIR(10)));
    pairs[2] = _mm256_shuffle_epi8(right, IN_BOTH_HALVES(PAIR(4), PAIR(8), PAIR(10), PAIR(12)));
}

/* Adds two taps to the sums of eight pixels, which are kept apart for the weights' two halves. */
INLINE void add_two_rows(__m256i low[3], __m256i high[3], __m256i upper, __m256i lower,
                         __m128i two_split_weights) {
    __m256i both = _mm256_broadcastq_epi64(two_split_weights), pairs[3];
    __m256i lows = _mm256_shuffle_epi8(both, _mm256_set1_epi32(0x05040100));
    __m256i highs = _mm256_shuffle_epi8(both, _mm256_set1_epi32(0x07060302));
    pair_rows(upper, lower, pairs);
    for (int i = 0; i < 3; i++) {
        low[i] = _mm256_add_epi32(low[i], _mm256_madd_epi16(pairs[i], lows));
        high[i] = _mm256_add_epi32(high[i], _mm256_madd_epi16(pairs[i], highs));
    }
}

INLINE ptrdiff_t fixed_vectors_down(const uint8_t *const *restrict rows,
                                    const SplitWeight *restrict split, ptrdiff_t taps,
                                    uint8_t *restrict out, ptrdiff_t x, ptrdiff_t to) {
    const __m256i spread =
        IN_BOTH_HALVES(0, 1, 2, ZERO, 3, 4, 5, ZERO, 6, 7, 8, ZERO, 9, 10, 11, ZERO);
    for (; x + 32 <= to; x += 32) {
        __m256i low[3], high[3];
        for (int i = 0; i < 3; i++) {
            low[i] = _mm256_set1_epi32(FIXED_HALF);
            high[i] = _mm256_setzero_si256();
        }
        ptrdiff_t tap = 0;
        for (; tap + 2 <= taps; tap += 2)
            add_two_rows(low, high, load(rows[tap] + x), load(rows[tap + 1] + x),
                         _mm_loadl_epi64((const void *)(split + tap)));
        if (tap < taps) {
            int32_t last;
            memcpy(&last, split + tap, sizeof last);
            add_two_rows(low, high, load(rows[tap] + x), _mm256_setzero_si256(),
                         _mm_cvtsi32_si128(last));
        }
        for (int i = 0; i < 3; i++)
            low[i] = _mm256_srai_epi32(_mm256_add_epi32(low[i], _mm256_slli_epi32(high[i], 8)),
                                       FIXED_BITS);
        store(out + x, _mm256_shuffle_epi8(narrow(low[0], low[1], low[2], low[2]), spread));
    }
    return x;
}

AVX2 void fixed_down(const uint8_t *const *rows, const Window *window, uint8_t *out, ptrdiff_t x,
                     ptrdiff_t to) {
    /* Most pictures keep about their size. A constant lets the weights stay in registers. */
    if (window->taps == 4)
        x = fixed_vectors_down(rows, window->split, 4, out, x, to);
    else
        x = fixed_vectors_down(rows, window->split, window->taps, out, x, to);
    portable_loops.fixed_down(rows, window, out, x, to);
}

INLINE void add_tap(__m256 *sums, int vectors, const float *values, float weight, bool fused) {
    for (int i = 0; i < vectors; i++) {
        __m256 v = _mm256_loadu_ps(values + 8 * i), w = _mm256_set1_ps(weight);
        sums[i] =
            fused ? _mm256_fmadd_ps(v, w, sums[i]) : _mm256_add_ps(sums[i], _mm256_mul_ps(v, w));
    }
}

INLINE void first_tap(__m256 *sums, int vectors, const float *values, float weight) {
    for (int i = 0; i < vectors; i++)
        sums[i] = _mm256_mul_ps(_mm256_loadu_ps(values + 8 * i), _mm256_set1_ps(weight));
}

AVX2 void float_across(const Stretch *stretch, ptrdiff_t plane, int unfused_block) {
    turn_strip(stretch, true);
    const Stretch s = *stretch;
    __m256i outputs[3][STRIP] = {{{0}}};
    for (ptrdiff_t x = s.first_output; x < s.output_end; x += STRIP) {
        for (ptrdiff_t i = 0; i < smaller(STRIP, s.output_end - x); i++) {
            const Window *window = &s.windows[x + i];
            const Column *columns = s.columns + (window->first - s.first_input);
            __m256 sums[3];
            ptrdiff_t tap = 1;
            first_tap(sums, 3, columns[0].real, window->weights[0].real);
            for (; tap < first_fused_tap(window, unfused_block); tap++)
                add_tap(sums, 3, columns[tap].real, window->weights[tap].real, false);
            for (; tap < window->taps; tap++)
                add_tap(sums, 3, columns[tap].real, window->weights[tap].real, true);
            for (int c = 0; c < 3; c++) outputs[c][i] = _mm256_castps_si256(sums[c]);
        }
        for (int c = 0; c < 3; c++) store_as_rows(outputs[c], s.out, 4 * (c * plane + x));
    }
}

INLINE void finish_run(const __m256 sums[RUN], Finish finish, uint8_t *out, ptrdiff_t x) {
    if (finish == TO_BYTES) {
        store(out + x,
              merge_halves(narrow(_mm256_cvtps_epi32(sums[0]), _mm256_cvtps_epi32(sums[1]),
                                  _mm256_cvtps_epi32(sums[2]), _mm256_cvtps_epi32(sums[3]))));
        return;
    }
    for (int i = 0; i < RUN; i++) {
        __m256 v = sums[i];
        if (finish == TO_WHOLE_FLOATS) {
            v = _mm256_min_ps(_mm256_max_ps(v, _mm256_setzero_ps()), _mm256_set1_ps(255));
            v = _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
        }
        store_output((float *)out + x + 8 * i, v);
    }
}

AVX2 void float_down(const uint8_t *const *rows, ptrdiff_t offset, const Window *window,
                     int unfused_block, Finish finish, uint8_t *out, ptrdiff_t x, ptrdiff_t to) {
    const Weight *weights = window->weights;
    const ptrdiff_t taps = window->taps, first_fused = first_fused_tap(window, unfused_block);
    for (; x + 8 * RUN <= to; x += 8 * RUN) {
        __m256 sums[RUN];
        ptrdiff_t tap = 1, at = offset + x;
        first_tap(sums, RUN, (const float *)rows[0] + at, weights[0].real);
        for (; tap < first_fused; tap++)
            add_tap(sums, RUN, (const float *)rows[tap] + at, weights[tap].real, false);
        for (; tap < taps; tap++)
            add_tap(sums, RUN, (const float *)rows[tap] + at, weights[tap].real, true);
        finish_run(sums, finish, out, x);
    }
    portable_loops.float_down(rows, offset, window, unfused_block, finish, out, x, to);
}

const Loops *avx2_loops(void) {
    static const Loops loops = {
        .name = "avx2",
        .rgb_to_rgbx = rgb_to_rgbx,
        .planes_to_rgbx = planes_to_rgbx,
        .rgbx_to_bytes = rgbx_to_bytes,
        .rgbx_to_floats = rgbx_to_floats,
        .fixed_across = fixed_across,
        .fixed_down = fixed_down,
        .float_across = float_across,
        .float_down = float_down,
        .flush = flush,
    };
    bool has_all = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                   __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
    return has_all ? &loops : NULL;
}

#else

const Loops *avx2_loops(void) { return NULL; }

#endif
