/* y = x·weightᵀ for each client, for a few ROWS against a large matrix [N, K], which is read once and never repacked.

   LANES divides K, 4 divides N, and TILE divides ROWS. */
#include "vector.h"
#include <stdint.h>

#define COLUMNS (LANES == 16 ? 4 : 2) /* so that the sums fit in the registers */

int run(float *y, const float *x, const float *weight, int64_t clients) {
    for (int64_t client = 0; client < clients; client++, y += ROWS * N, x += ROWS * K, weight += (int64_t)N * K)
        for (int64_t n = 0; n < N; n += COLUMNS)
            for (int row = 0; row < ROWS; row += TILE) {
                vector dots[TILE][COLUMNS] = {0};
                for (int k = 0; k < K; k += LANES) {
                    UNROLLED for (int j = 0; j < COLUMNS / 2; j++)
                        __builtin_prefetch(weight + (n + COLUMNS + row / TILE % 2 * COLUMNS / 2 + j) * K + k);
                    UNROLLED for (int i = 0; i < TILE; i++) {
                        vector own = AT(x + (row + i) * K + k);
                        UNROLLED for (int j = 0; j < COLUMNS; j++) dots[i][j] += own * AT(weight + (n + j) * K + k);
                    }
                }
                UNROLLED for (int i = 0; i < TILE; i++)
                    UNROLLED for (int j = 0; j < COLUMNS; j++) y[(row + i) * N + n + j] = total(dots[i][j]);
            }
    return 0;
}
