/* y += (x·leftᵀ)·right for each client, where BLAS spends most of its time on setting up such small products.

   The sizes are macros: ROWS of x and y, K columns of x, N of y (both at least 16),
   and TILE and BLOCK, which divide ROWS. */
#include "vector.h"
#include <stdint.h>

#define RANKS (LANES == 16 || TILE == 1 ? TILE : 2) /* at a time, so that the sums fit in the registers */

/* A row that is no multiple of LANES ends in a vector that overlaps the one before; this is 0 where it does. */
static inline vector tail(int length) {
    vector mask;
    for (int lane = 0; lane < LANES; lane++) mask[lane] = lane >= LANES - length % LANES;
    return mask;
}

static inline void add_products(vector dots[TILE][RANKS], const float *x, const float *left, vector mask) {
    UNROLLED for (int i = 0; i < TILE; i++) {
        vector own = AT(x + i * K) * mask;
        UNROLLED for (int j = 0; j < RANKS; j++) dots[i][j] += own * AT(left + j * K);
    }
}

static inline void add_columns(float *y, const float *gram, const float *right, int64_t rank, vector mask) {
    for (int first = 0; first < ROWS; first += BLOCK) {
        vector sums[BLOCK] = {0};
        for (int64_t r = 0; r < rank; r++) {
            vector other = AT(right + r * N);
            UNROLLED for (int i = 0; i < BLOCK; i++) sums[i] += gram[r * ROWS + first + i] * other;
        }
        UNROLLED for (int i = 0; i < BLOCK; i++) AT(y + (first + i) * N) += sums[i] * mask;
    }
}

/* left: [clients, room, K] and right: [clients, room, N], of which `rank` rows count. TILE divides `rank`. */
int run(float *y, const float *x, const float *left, const float *right, int64_t clients, int64_t rank, int64_t room) {
    float gram[rank * ROWS];
    const vector all = (vector){0} + 1;
    for (int64_t client = 0; client < clients; client++) {
        for (int64_t start = 0; start < rank; start += RANKS)
            for (int row = 0; row < ROWS; row += TILE) {
                int64_t r = start + RANKS <= rank ? start : rank - RANKS; /* the last tile overlaps the one before */
                vector dots[TILE][RANKS] = {0};
                for (int k = 0; k + LANES <= K; k += LANES) add_products(dots, x + row * K + k, left + r * K + k, all);
                if (K % LANES) add_products(dots, x + (row + 1) * K - LANES, left + (r + 1) * K - LANES, tail(K));
                UNROLLED for (int j = 0; j < RANKS; j++)
                    UNROLLED for (int i = 0; i < TILE; i++) gram[(r + j) * ROWS + row + i] = total(dots[i][j]);
            }
        for (int n = 0; n + LANES <= N; n += LANES) add_columns(y + n, gram, right + n, rank, all);
        if (N % LANES) add_columns(y + N - LANES, gram, right + N - LANES, rank, tail(N));
        y += ROWS * N, x += ROWS * K, left += room * K, right += room * N;
    }
    return 0;
}
