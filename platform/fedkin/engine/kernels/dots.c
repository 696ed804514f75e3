/* y = x·weightᵀ for each client, for a few ROWS against a large matrix [N, K], which is read once and never repacked.

   LANES divides K, 4 divides N, and TILE divides ROWS. */
#include "vector.h"
#include <stdint.h>

int run(float *y, const float *x, const float *weight, int64_t clients) {
    for (int64_t client = 0; client < clients; client++, y += ROWS * N, x += ROWS * K, weight += (int64_t)N * K)
        for (int64_t n = 0; n < N; n += 4)
            for (int row = 0; row < ROWS; row += TILE) {
                vector dots[TILE][4] = {0};
                for (int k = 0; k < K; k += LANES) {
                    __builtin_prefetch(weight + (n + 4 + row / TILE % 2 * 2) * K + k);
                    __builtin_prefetch(weight + (n + 5 + row / TILE % 2 * 2) * K + k);
                    UNROLLED for (int j = 0; j < 4; j++) {
                        vector other = AT(weight + (n + j) * K + k);
                        UNROLLED for (int i = 0; i < TILE; i++) dots[i][j] += AT(x + (row + i) * K + k) * other;
                    }
                }
                UNROLLED for (int i = 0; i < TILE; i++)
                    UNROLLED for (int j = 0; j < 4; j++) y[(row + i) * N + n + j] = total(dots[i][j]);
            }
    return 0;
}
