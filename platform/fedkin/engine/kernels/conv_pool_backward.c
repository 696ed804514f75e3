/* The backward pass of a convolution whose output is max-pooled, for a stack of clients.

   Only each window's winner has a gradient, and after a ReLU only about half of those, so this visits an eighth of the
   positions that a dense pass does. P is the number of positions after pooling. */
#if KW * CI <= 8
#define LANES 8
#endif
#include "image.h"
#include "vector.h"
#include <stdlib.h>

enum {
    IMAGE = (H + 2 * PH) * LINE + LANES, /* padded, with room to read past the end */
    SPAN = (ROW + LANES - 1) / LANES,
    PATCH = KH * SPAN, /* in vectors; a kernel is padded to them with zeros */
    PART = PATCH <= 12 ? PATCH : SPAN <= 12 ? SPAN : KH, /* the vectors that are held in registers at once */
};

/* x, dx: [rows, H, W, clients, CI]; kernel, dkernel: [clients, CO, KH, KW, CI]; dbias: [clients, CO];
   slope, winner: [rows, P, clients, CO]. dx may be NULL. */
int run(const float *x, const float *kernel, const float *slope, const int64_t *winner, float *dx, float *dkernel,
        float *dbias, int64_t rows, int64_t clients) {
    size_t padded = clients * CO * PATCH * LANES, whole = (IMAGE + 15) / 16 * 16;
    float *memory = calloc(2 * padded + 2 * whole + 16 + 2 * P + OH * OW, 4);
    if (!memory) return 1;
    float *weights = (float *)(((uintptr_t)memory + 63) & ~(uintptr_t)63), *sums = weights + padded;
    float *image = sums + padded, *dimage = image + whole, *values = dimage + whole;
    int *starts = (int *)(values + P), *corner = starts + P;
    for (int place = 0; place < OH * OW; place++) corner[place] = place / OW * SH * LINE + place % OW * SW * CI;

    memset(dbias, 0, 4 * clients * CO);
    for (int64_t r = 0; dx && r < clients * CO * KH; r++) memcpy(weights + r * SPAN * LANES, kernel + r * ROW, 4 * ROW);

    for (int64_t row = 0; row < rows; row++) { /* outermost, since the clients of a row share its cache lines */
        for (int64_t client = 0; client < clients; client++) {
            gather(image, x, row, client, clients);
            if (dx) memset(dimage, 0, 4 * IMAGE);
            for (int out = 0; out < CO; out++) {
                int count = 0;
                float total = 0;
                for (int p = 0; p < P; p++) {
                    int64_t at = ((row * P + p) * clients + client) * CO + out;
                    values[count] = slope[at];
                    starts[count] = corner[winner[at]];
                    total += slope[at];
                    count += slope[at] != 0;
                }
                dbias[client * CO + out] += total;
                for (int first = 0; count && first < PATCH; first += PART) {
                    vector held[PART];
                    int offset[PART];
                    size_t part = ((client * CO + out) * PATCH + first) * LANES;
                    UNROLLED for (int v = 0; v < PART; v++) {
                        offset[v] = (first + v) / SPAN * LINE + (first + v) % SPAN * LANES;
                        held[v] = AT(sums + part + v * LANES);
                    }
                    for (int n = 0; n < count; n++) {
                        UNROLLED for (int v = 0; v < PART; v++) held[v] += values[n] * AT(image + starts[n] + offset[v]);
                    }
                    UNROLLED for (int v = 0; v < PART; v++) AT(sums + part + v * LANES) = held[v];
                    if (!dx) continue;
                    UNROLLED for (int v = 0; v < PART; v++) held[v] = AT(weights + part + v * LANES);
                    for (int n = 0; n < count; n++) {
                        float value = values[n], *patch = dimage + starts[n];
                        UNROLLED for (int v = 0; v < PART; v++) AT(patch + offset[v]) += value * held[v];
                    }
                }
            }
            for (int y = 0; dx && y < H; y++)
                for (int i = 0; i < W; i++)
                    memcpy(dx + (((row * H + y) * W + i) * clients + client) * CI,
                           dimage + (y + PH) * LINE + (i + PW) * CI, 4 * CI);
        }
    }
    for (int64_t r = 0; r < clients * CO * KH; r++) memcpy(dkernel + r * ROW, sums + r * SPAN * LANES, 4 * ROW);
    free(memory);
    return 0;
}
