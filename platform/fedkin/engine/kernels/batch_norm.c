/* BatchNorm in training, and the clamp that may follow it, in two sweeps forward and two backward.

   x, y and their gradients are [places, clients, channels]. A client's first `counts` places are real. */
#include "vector.h"
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK 16 /* places that are summed apart, while they are in the cache, and so that little is lost in rounding */
#define PLACES(p, start, count) for (int64_t p = start; p < count && p < start + BLOCK; p++)
#define SOON(pointer) __builtin_prefetch((pointer) + (p + BLOCK) * c.line + i, 0, 2)

typedef struct { float epsilon, momentum, low, high; } Settings;
typedef struct { const float *x, *weight, *bias; float *mean, *spread; int64_t count, places, line, channels; } Client;

/* One formula for both passes, which must agree on what is clamped. */
INLINE vector normalised(Client c, vector centred, int64_t i, int lanes) {
    vector scale = GET(c.spread) * GET(c.weight);
    return centred * scale + GET(c.bias);
}

static void forward(Client c, Settings s, float *y, float *running_mean, float *running_variance) {
    for (int64_t start = 0; start < c.count; start += BLOCK) {
        float size = c.count - start < BLOCK ? c.count - start : BLOCK, share = size / (start + size);
        EACH(i, c.channels) {
            vector mean = ZERO, squares = ZERO;
            PLACES(p, start, c.count) mean += GET(c.x + p * c.line), SOON(c.x);
            mean /= size;
            PLACES(p, start, c.count) squares += (GET(c.x + p * c.line) - mean) * (GET(c.x + p * c.line) - mean);
            vector gap = mean - GET(c.mean);
            PUT(c.spread, GET(c.spread) + squares + gap * gap * (start * share)), PUT(c.mean, GET(c.mean) + gap * share);
        }
    }
    for (int64_t i = 0; i < c.channels; i++) {
        running_mean[i] += s.momentum * (c.mean[i] - running_mean[i]);
        running_variance[i] += s.momentum * (c.spread[i] / (c.count - 1) - running_variance[i]);
        c.spread[i] = 1 / sqrtf(c.spread[i] / c.count + s.epsilon);
    }
    for (int64_t p = c.places; p--;) /* from the end, which is still in the cache */
        EACH(i, c.channels) {
            vector value = normalised(c, GET(c.x + p * c.line) - GET(c.mean), i, lanes);
            value = CHOOSE(value < s.low, ZERO + s.low, value);
            PUT(y + p * c.line, CHOOSE(value > s.high, ZERO + s.high, value));
        }
}

INLINE vector passed(Client c, Settings s, vector centred, vector slope, int64_t i, int lanes) {
    vector value = normalised(c, centred, i, lanes);
    return CHOOSE((value <= s.low) | (value >= s.high), ZERO, slope);
}

static void backward(Client c, Settings s, const float *slope, float *below, float *of_weight, float *of_bias) {
    for (int64_t start = 0; start < c.count; start += BLOCK)
        EACH(i, c.channels) {
            vector sum = ZERO, products = ZERO;
            PLACES(p, start, c.count) {
                vector centred = GET(c.x + p * c.line) - GET(c.mean);
                vector own = passed(c, s, centred, GET(slope + p * c.line), i, lanes);
                sum += own, products += own * centred, SOON(c.x), SOON(slope);
            }
            PUT(of_bias, GET(of_bias) + sum), PUT(of_weight, GET(of_weight) + products * GET(c.spread));
        }
    float share = 1.f / c.count;
    for (int64_t p = c.count; p--;)
        EACH(i, c.channels) {
            vector centred = GET(c.x + p * c.line) - GET(c.mean), spread = GET(c.spread);
            vector own = passed(c, s, centred, GET(slope + p * c.line), i, lanes);
            own -= (GET(of_bias) + centred * spread * GET(of_weight)) * share;
            PUT(below + p * c.line, own * spread * GET(c.weight));
        }
    for (int64_t p = c.count; p < c.places; p++) memset(below + p * c.line, 0, 4 * c.channels);
}

/* Without `slope`: `out` is y, `first` and `second` are the running mean and variance, and `statistics`
   [2, clients, channels] goes from zeros to the means and the inverse deviations.
   With it: `out` is the gradient of x, and `first` and `second` go from zeros to those of the weight and the bias. */
int run(const float *x, const float *weight, const float *bias, float *statistics, const Settings *settings,
        const int64_t *counts, int64_t clients, int64_t places, int64_t channels, const float *slope, float *out,
        float *first, float *second) {
    for (int64_t client = 0, at = 0, line = clients * channels; client < clients; client++, at += channels) {
        Client c = {x + at, weight + at, bias + at, statistics + at, statistics + line + at,
                    counts[client], places, line, channels};
        if (slope) backward(c, *settings, slope + at, out + at, first + at, second + at);
        else forward(c, *settings, out + at, first + at, second + at);
    }
    return 0;
}
