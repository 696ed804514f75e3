/* c [M, N] = a [M, K] · b [K, N] for each of `count` triples that lie `apart` floats from each other.

   An operand is lines of floats, and its LINE is the distance between two. They are rows, or columns if it is TURNED.
   Lines that lie far apart compete for one set of the cache, so they are copied together first. LANES divides N. */
#include "vector.h"
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define TILES ((M + 5) / 6)
#define ROWS ((M + TILES - 1) / TILES)
#define VECTORS (LANES == 16 && N % 64 == 0 ? 4 : N % (2 * LANES) == 0 ? 2 : 1)

typedef struct { int lines, length; int64_t line; } Shape;
static const Shape A = {A_TURNED ? K : M, A_TURNED ? M : K, A_LINE}, B = {B_TURNED ? N : K, B_TURNED ? K : N, B_LINE};

static inline const float *together(float *to, const float *from, Shape shape) {
    if (shape.line == shape.length) return from;
    for (int i = 0; i < shape.lines; i++) memcpy(to + i * shape.length, from + i * shape.line, 4 * shape.length);
    return to;
}

static inline void multiply(float *restrict c, const float *restrict a, const float *restrict b) {
    vector sums[ROWS][VECTORS] = {0};
    for (int k = 0; k < K; k++)
        UNROLLED for (int i = 0; i < ROWS; i++) { /* one factor at a time, or 16 registers would not hold the sums */
            float factor = a[A_TURNED ? k * M + i : i * K + k];
            UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += factor * AT(b + k * N + j * LANES);
        }
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int j = 0; j < VECTORS; j++) AT(c + i * (int64_t)C_LINE + j * LANES) = sums[i][j];
}

int run(float *c, const float *a, const float *b, int64_t count, int64_t c_apart, int64_t a_apart, int64_t b_apart) {
    float *scratch = aligned_alloc(64, (4 * (2 * (size_t)K * N + (size_t)M * K) + 63) / 64 * 64);
    if (!scratch) return 1;
    for (; count--; a += a_apart, b += b_apart, c += c_apart) {
        const float *left = together(scratch + 2 * K * N, a, A), *right = together(scratch + K * N, b, B);
        if (B_TURNED) {
            for (int n = 0; n < N; n += LANES)
                for (int k = 0; k < K; k++)
                    UNROLLED for (int j = n; j < n + LANES; j++) scratch[k * N + j] = right[j * K + k];
            right = scratch;
        }
        for (int n = 0; n < N; n += VECTORS * LANES)
            for (int start = 0; start < M; start += ROWS) {
                int m = start + ROWS <= M ? start : M - ROWS; /* the last tile overlaps the one before */
                multiply(c + m * (int64_t)C_LINE + n, left + (A_TURNED ? m : m * K), right + n);
            }
    }
    free(scratch);
    return 0;
}
