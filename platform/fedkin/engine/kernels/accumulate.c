/* c [M, K] += a [M, R] · b [R, K] for each client, in one sweep over whichever of b and c is the large matrix.

   LANES divides K, and blocks of MB and RB rows divide M and R. */
#include "vector.h"
#include <stdint.h>

int run(float *restrict c, const float *restrict a, const float *restrict b, int64_t clients) {
    for (int64_t client = 0; client < clients; client++, c += (int64_t)M * K, a += M * R, b += (int64_t)R * K)
        for (int64_t r = 0; r < R; r += RB)
            for (int64_t m = 0; m < M; m += MB)
                for (int k = 0; k < K; k += LANES) {
                    vector sums[MB];
                    const float *factors = a + m * R + r;
                    __asm__ volatile("" : "+r"(factors)); /* else the compiler spills all factors as whole vectors */
                    UNROLLED for (int i = 0; i < MB; i++) sums[i] = AT(c + (m + i) * K + k);
                    UNROLLED for (int j = 0; j < RB; j++) {
                        vector other = AT(b + (r + j) * K + k);
                        UNROLLED for (int i = 0; i < MB; i++) sums[i] += factors[i * R + j] * other;
                    }
                    UNROLLED for (int i = 0; i < MB; i++) AT(c + (m + i) * K + k) = sums[i];
                }
    return 0;
}
