/* Both libraries use Keys' cubic with a = -0.5, stretched by the scale when shrinking. They differ
 * in precision and in the order of operations, and every cast and bracket here follows theirs. */
#include "windows.h"

#include <math.h>
#include <stdlib.h>

static Axis empty_axis(ptrdiff_t count, ptrdiff_t most_taps, bool resizes) {
    size_t taps = (size_t)count * (size_t)most_taps;
    Window *windows =
        calloc(1, (size_t)count * sizeof(Window) + taps * (sizeof(Weight) + sizeof(SplitWeight)));
    if (windows) {
        Weight *weights = (Weight *)(windows + count);
        SplitWeight *split = (SplitWeight *)(weights + taps);
        for (ptrdiff_t i = 0; i < count; i++)
            windows[i] =
                (Window){.weights = weights + i * most_taps, .split = split + i * most_taps};
    }
    return (Axis){windows, count, most_taps, resizes};
}

static Axis unchanged_axis(ptrdiff_t first_output, ptrdiff_t count, Weight one) {
    Axis axis = empty_axis(count, 1, false);
    for (ptrdiff_t i = 0; axis.windows && i < count; i++) {
        axis.windows[i].first = first_output + i;
        axis.windows[i].taps = 1;
        axis.windows[i].weights[0] = one;
    }
    return axis;
}

static void place(Window *window, double low, double high, ptrdiff_t inputs, ptrdiff_t most_taps) {
    window->first = larger((ptrdiff_t)(low + 0.5), 0);
    window->taps = smaller(smaller((ptrdiff_t)(high + 0.5), inputs) - window->first, most_taps);
}

static double pillow_cubic(double x) {
    x = fabs(x);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static void weigh_as_pillow(Window *window, double centre, double shrink, double *cubic) {
    double total = 0;
    for (ptrdiff_t tap = 0; tap < window->taps; tap++) {
        cubic[tap] = pillow_cubic(((double)(window->first + tap) - centre + 0.5) * shrink);
        total += cubic[tap];
    }
    window->split_start = FIXED_HALF;
    for (ptrdiff_t tap = 0; tap < window->taps; tap++) {
        double share = cubic[tap] / total;
        int32_t fixed = (int32_t)(share * (1 << FIXED_BITS) + copysign(0.5, share));
        window->weights[tap].fixed = fixed;
        window->split[tap] = (SplitWeight){(int16_t)(fixed & 255), (int16_t)(fixed >> 8)};
        window->split_start += 128 * 256 * (fixed >> 8);
    }
}

Axis pillow_axis(ptrdiff_t inputs, ptrdiff_t outputs, ptrdiff_t first_output, ptrdiff_t count) {
    if (inputs == outputs)
        return unchanged_axis(first_output, count, (Weight){.fixed = 1 << FIXED_BITS});
    double scale = (double)inputs / (double)outputs;
    double stretch = fmax(scale, 1), reach = 2 * stretch;
    ptrdiff_t most_taps = smaller((ptrdiff_t)ceil(reach) * 2 + 1, inputs);
    double *cubic = malloc((size_t)most_taps * sizeof(double));
    if (!cubic) return (Axis){0};
    Axis axis = empty_axis(count, most_taps, true);
    axis.most_taps = 1; /* the bound above is seldom reached */
    for (ptrdiff_t i = 0; axis.windows && i < count; i++) {
        double centre = ((double)(first_output + i) + 0.5) * scale;
        place(&axis.windows[i], centre - reach, centre + reach, inputs, most_taps);
        weigh_as_pillow(&axis.windows[i], centre, 1 / stretch, cubic);
        axis.most_taps = larger(axis.most_taps, axis.windows[i].taps);
    }
    free(cubic);
    return axis;
}

static float multiply_add(float a, float b, float c, bool fused) {
    return fused ? fmaf(a, b, c) : a * b + c;
}

static float torch_cubic(float x, bool fused) {
    x = fabsf(x);
    if (x < 1) return multiply_add(multiply_add(1.5f, x, -2.5f, fused) * x, x, 1, fused);
    return x < 2 ? multiply_add(multiply_add(-0.5f * x + 2.5f, x, -4, fused), x, 2, fused) : 0;
}

static void weigh_as_torch(Window *window, float centre, float shrink, bool fused) {
    float total = 0;
    for (ptrdiff_t tap = 0; tap < window->taps; tap++) {
        float offset = (float)(window->first + tap) - centre;
        window->weights[tap].real = torch_cubic((float)((offset + 0.5) * shrink), fused);
        total += window->weights[tap].real;
    }
    for (ptrdiff_t tap = 0; tap < window->taps; tap++) window->weights[tap].real /= total;
}

Axis torch_axis(ptrdiff_t inputs, ptrdiff_t outputs, bool fused) {
    if (inputs == outputs) return unchanged_axis(0, outputs, (Weight){.real = 1});
    float scale = (float)inputs / (float)outputs;
    float stretch = fmaxf(scale, 1), reach = 2 * stretch;
    ptrdiff_t most_taps = smaller((ptrdiff_t)ceilf(reach) * 2 + 1, inputs);
    Axis axis = empty_axis(outputs, most_taps, true);
    for (ptrdiff_t i = 0; axis.windows && i < outputs; i++) {
        float centre = (float)(scale * ((double)i + 0.5));
        place(&axis.windows[i], centre - reach, centre + reach, inputs, most_taps);
        weigh_as_torch(&axis.windows[i], centre, (float)(1.0 / stretch), fused);
    }
    return axis;
}
