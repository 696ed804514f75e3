/* One elementwise FORMULA over equally long arrays X(0), X(1), … and numbers c[0], c[1], …, in one sweep. */
#include "vector.h"
#include <stdint.h>

int run(float *out, int64_t length, const float *restrict c, const float *x0, const float *x1, const float *x2,
        const float *x3) {
    int64_t i = 0;
#define X(n) AT(x##n + i)
    for (; i + LANES <= length; i += LANES) AT(out + i) = FORMULA;
#undef X
#define X(n) x##n[i]
    for (; i < length; i++) out[i] = FORMULA;
    return 0;
}
