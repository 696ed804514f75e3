/* A convolution and the max-pooling of its output in one pass, for a stack of clients.

   A window's sums never leave the registers. Windows do not overlap. They are WH high and WW wide. */
#if CO <= 8
#define LANES 8
#endif
#include "image.h"
#include "vector.h"
#include <stdlib.h>

#ifdef __AVX512F__
#define SUMS 16
#else
#define SUMS 8
#endif

typedef int64_t places __attribute__((vector_size(8 * LANES)));

enum {
    ACROSS = OW / WW,
    P = OH / WH * ACROSS,
    WINDOW = WH * WW,
    VECTORS = (CO + LANES - 1) / LANES,
    WIDE = VECTORS % 2 == 0 && 2 * WINDOW <= SUMS ? 2 : 1, /* vectors of channels, and windows, that are summed at once */
    MANY = SUMS > WIDE * WINDOW ? SUMS / (WIDE * WINDOW) : 1,
    BLOCK = WIDE * LANES,
    TAPS = KH * ROW + 1, /* the bias is the last */
    PACKED = VECTORS * LANES * TAPS,
    TOGETHER = 1 + (1 << 15) / PACKED, /* clients that go through a row together, since they share its cache lines */
};

/* One block of channels of one image. `out` and `winner` move by `pitch` from each window to the next. */
static inline __attribute__((always_inline)) void sweep(const float *image, const float *weights, float *out,
                                                        int64_t *winner, int64_t pitch, int channels) {
    for (int first = 0; first < P; first += MANY) {
        vector sums[MANY][WINDOW][WIDE];
        const float *corner[MANY];
        UNROLLED for (int m = 0; m < MANY; m++) {
            int p = first + m < P ? first + m : P - 1;
            corner[m] = image + p / ACROSS * WH * SH * LINE + p % ACROSS * WW * SW * CI;
            UNROLLED for (int i = 0; i < WINDOW; i++)
                UNROLLED for (int v = 0; v < WIDE; v++) sums[m][i][v] = AT(weights + (TAPS - 1) * BLOCK + v * LANES);
        }
        for (int y = 0; y < KH; y++)
            for (int k = 0; k < ROW; k++) {
                const float *tap = weights + (y * ROW + k) * BLOCK;
                UNROLLED for (int m = 0; m < MANY; m++)
                    UNROLLED for (int i = 0; i < WINDOW; i++) {
                        float value = corner[m][(y + i / WW * SH) * LINE + i % WW * SW * CI + k];
                        UNROLLED for (int v = 0; v < WIDE; v++) sums[m][i][v] += value * AT(tap + v * LANES);
                    }
            }
        UNROLLED for (int m = 0; m < MANY; m++) {
            int p = first + m;
            if (p >= P) break;
            vector best[WIDE];
            places won[WIDE];
            UNROLLED for (int v = 0; v < WIDE; v++) {
                best[v] = sums[m][0][v];
                integers where = {0};
                UNROLLED for (int i = 1; i < WINDOW; i++) { /* as in torch, the first of equals wins, and so does NaN */
                    vector next = sums[m][i][v];
                    integers wins = (next > best[v]) | (next != next);
                    best[v] = (vector)(((integers)next & wins) | ((integers)best[v] & ~wins));
                    where = (wins & (i / WW * OW + i % WW)) | (where & ~wins);
                }
                won[v] = __builtin_convertvector(where + (p / ACROSS * WH * OW + p % ACROSS * WW), places);
            }
            memcpy(out + p * pitch, best, 4 * channels);
            if (winner) memcpy(winner + p * pitch, won, 8 * channels);
        }
    }
}

/* From [CO, KH, KW, CI] to blocks of [TAPS, BLOCK]. */
static void pack(const float *kernel, const float *bias, float *weights) {
    for (int first = 0; first < CO; first += BLOCK) {
        float *block = weights + first * TAPS;
        int channels = CO - first < BLOCK ? CO - first : BLOCK;
        for (int k = 0; k < TAPS - 1; k++)
            for (int c = 0; c < channels; c++) block[k * BLOCK + c] = kernel[(first + c) * (TAPS - 1) + k];
        if (bias) memcpy(block + (TAPS - 1) * BLOCK, bias + first, 4 * channels);
    }
}

/* x: [rows, H, W, clients, CI]; kernel: [clients, CO, KH, KW, CI]; bias: [clients, CO];
   out, winner: [rows, P, clients, CO]. bias and winner may be NULL. */
int run(const float *x, const float *kernel, const float *bias, float *out, int64_t *winner, int64_t rows,
        int64_t clients) {
    int64_t together = clients < TOGETHER ? clients : TOGETHER;
    float *memory = calloc(16 + together * PACKED + (H + 2 * PH) * LINE, 4);
    if (!memory) return 1;
    float *packed = (float *)(((uintptr_t)memory + 63) & ~(uintptr_t)63), *image = packed + together * PACKED;
    for (int64_t start = 0; start < clients; start += together) {
        int64_t end = start + together < clients ? start + together : clients;
        for (int64_t client = start; client < end; client++)
            pack(kernel + client * CO * KH * ROW, bias ? bias + client * CO : NULL, packed + (client - start) * PACKED);
        for (int64_t row = 0; row < rows; row++)
            for (int64_t client = start; client < end; client++) {
                gather(image, x, row, client, clients);
                for (int first = 0; first < CO; first += BLOCK) {
                    const float *weights = packed + (client - start) * PACKED + first * TAPS;
                    int64_t at = (row * P * clients + client) * CO + first, *won = winner ? winner + at : NULL;
                    if (first + BLOCK <= CO) sweep(image, weights, out + at, won, clients * CO, BLOCK);
                    else sweep(image, weights, out + at, won, clients * CO, CO % BLOCK);
                }
            }
    }
    free(memory);
    return 0;
}
