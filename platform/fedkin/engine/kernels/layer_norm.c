/* LayerNorm with each client's own weight and bias, or its gradients. x is [clients, rows, width]. */
#include "vector.h"
#include <math.h>
#include <stdint.h>

/* Without `slope`, `out` is the result, and `statistics` gets each row's mean and inverse deviation.
   With it, `out` is the gradient of x, and those of the weight and the bias are added to theirs. */
int run(const float *x, const float *weight, const float *bias, const float *epsilon, float *statistics, int64_t clients,
        int64_t rows, int64_t width, const float *slope, float *out, float *of_weight, float *of_bias) {
    vector place;
    UNROLLED for (int lane = 0; lane < LANES; lane++) place[lane] = lane;
    for (int64_t own = 0; own < clients * width; own += width)
        for (int64_t row = 0; row < rows; row++, x += width, out += width, statistics += 2) {
            vector first = ZERO, second = ZERO;
            if (!slope) {
                EACH(i, width) first += GET(x);
                float mean = statistics[0] = total(first) / width;
                EACH(i, width) second += CHOOSE(place < (float)lanes, (GET(x) - mean) * (GET(x) - mean), ZERO);
                float spread = statistics[1] = 1 / sqrtf(total(second) / width + *epsilon);
                EACH(i, width) PUT(out, (GET(x) - mean) * spread * GET(weight + own) + GET(bias + own));
                continue;
            }
            float mean = statistics[0], spread = statistics[1];
            EACH(i, width) {
                vector scaled = GET(slope) * (GET(x) - mean) * spread;
                first += GET(slope) * GET(weight + own), second += scaled * GET(weight + own);
                PUT(of_weight + own, GET(of_weight + own) + scaled), PUT(of_bias + own, GET(of_bias + own) + GET(slope));
            }
            float shift = total(first) / width, tilt = total(second) / width * spread;
            EACH(i, width) PUT(out, (GET(slope) * GET(weight + own) - shift - (GET(x) - mean) * tilt) * spread);
            slope += width;
        }
    return 0;
}
