/* One direction of an LSTM layer (GATES = 4) or a GRU layer (3) of width H, through all its steps, or BACKWARD.

   A client's recurrent matrix is packed once, and then stays in the cache. Its products with the input come ready. */
#include "tiles.h"
#include <stdlib.h>

enum { G = GATES * H, PANEL = WIDE * LANES, K = BACKWARD ? G : H, N = BACKWARD ? H : G };
enum { PANELS = (N + PANEL - 1) / PANEL, LINE = (G + PANEL - 1) / PANEL * PANEL + 16 };

INLINE vector grown(vector x) {
    vector power, rest = exponential(CHOOSE(x > 60, ZERO + 60, CHOOSE(x < -60, ZERO - 60, x)), &power);
    return power * rest + (power - 1); /* eˣ − 1 */
}
INLINE vector sigmoid(vector x) { return 1 / (2 + grown(-x)); }
INLINE vector hyperbolic(vector x) { return x = grown(x + x), x / (x + 2); }

static void pack(float *panels, const float *weight) {
    for (int n = 0; n < N; n += PANEL)
        for (int k = 0; k < K; k++, panels += PANEL)
            if (BACKWARD && n + PANEL <= N) memcpy(panels, weight + k * H + n, 4 * PANEL);
            else
                for (int j = 0; j < PANEL; j++)
                    panels[j] = n + j >= N ? 0 : weight[BACKWARD ? k * H + n + j : (n + j) * H + k];
}

/* Meanwhile it fetches a step's worth of two arrays as large as the gates. */
static void product(float *c, const float *a, const float *panels, int64_t rows, const float *first,
                    const float *second) {
    enum { FROM = BACKWARD ? LINE : H, PACE = 4 * TALL * G / (PANELS * K) + 1 };
    for (int64_t p = 0; p < PANELS; p++)
        for (int64_t r = 0; r < rows; r += TALL) {
            int64_t at = r * G + p * TALL * G / PANELS;
            Matrix own = {a + r * FROM, FROM, 1}, panel = {panels + p * K * PANEL, PANEL, 1};
            Blend how = {.soon = {(const char *)(first + at), (const char *)(second + at)}, .pace = PACE};
            if (r + TALL <= rows) tile(c, LINE, r * LINE + p * PANEL, own, panel, TALL, K, how, WIDE, LANES);
            else tile(c, LINE, r * LINE + p * PANEL, own, panel, rows - r, K, how, WIDE, LANES);
        }
}

/* One row of one step. The next step's states lie `next` floats on. */
INLINE void advance(float *gates, const float *recurrent, const float *bias, float *h, float *c, int64_t next) {
    EACH(i, H) {
        vector given[GATES], own[GATES];
        UNROLLED for (int g = 0; g < GATES; g++)
            given[g] = GET(gates + g * H) + GET(bias + g * H), own[g] = GET(recurrent + g * H) + GET(bias + G + g * H);
        vector first = sigmoid(given[0] + own[0]), second = sigmoid(given[1] + own[1]);
#if GATES == 4
        vector fresh = hyperbolic(given[2] + own[2]), out = sigmoid(given[3] + own[3]);
        vector cell = second * GET(c) + first * fresh;
        PUT(gates + 3 * H, out), PUT(c + next, cell), PUT(h + next, out * hyperbolic(cell));
#else
        vector fresh = hyperbolic(given[2] + first * own[2]);
        PUT(c + next, own[2]), PUT(h + next, fresh + second * (GET(h) - fresh));
#endif
        PUT(gates, first), PUT(gates + H, second), PUT(gates + 2 * H, fresh);
    }
}

/* `carried` is the gradient that bypasses the matrix: of an LSTM's cell, or of a GRU's state.
   `near` is a copy of `of_own`. */
INLINE void retreat(const float *gates, const float *h, const float *c, int64_t next, const float *slope,
                    const float *later, float *carried, float *of_given, float *of_own, float *near, float *of_bias) {
    EACH(i, H) {
        vector first = GET(gates), second = GET(gates + H), fresh = GET(gates + 2 * H), d = GET(slope) + GET(later);
#if GATES == 4
        vector out = GET(gates + 3 * H), cell = hyperbolic(GET(c + next));
        vector inner = GET(carried) + d * out * (1 - cell * cell);
        vector found[] = {inner * fresh * first * (1 - first), inner * GET(c) * second * (1 - second),
                          inner * first * (1 - fresh * fresh), d * cell * out * (1 - out)};
        PUT(carried, inner * second);
#else
        d += GET(carried);
        vector inner = d * (1 - second) * (1 - fresh * fresh);
        vector found[] = {inner * GET(c + next) * first * (1 - first),
                          d * (GET(h) - fresh) * second * (1 - second), inner};
        PUT(carried, d * second);
#endif
        UNROLLED for (int g = 0; g < GATES; g++) {
            vector own = found[g];
            if (GATES == 3 && g == 2) own *= first;
            PUT(of_given + g * H, found[g]), PUT(near + g * H, own);
            PUT(of_bias + g * H, GET(of_bias + g * H) + found[g]);
            if (GATES == 3) PUT(of_own + g * H, own), PUT(of_bias + G + g * H, GET(of_bias + G + g * H) + own);
        }
    }
}

/* gates, of_given, of_own: [clients, steps, rows, G]; h, c: [clients, steps + 1, rows, H], whose first step is given;
   weight: [clients, G, H]; bias: [clients, 2, G], the input's and the state's, or BACKWARD zeros for their gradients;
   slope: [clients, steps, rows, H]; of_states: [clients, 2, rows, H], which gets what passes and bypasses the matrix.
   A GRU's `c` holds the recurrent part of its candidate. An LSTM's `of_own` and second bias would equal the first. */
int run(float *gates, float *h, float *c, const float *weight, float *bias, int64_t clients, int64_t steps, int64_t rows,
        const float *slope, float *of_states, float *of_given, float *of_own) {
    float *panels = aligned_alloc(64, (4 * ((size_t)PANELS * PANEL * K + 2 * rows * LINE) + 63) / 64 * 64);
    if (!panels) return 1;
    float *result = panels + PANELS * PANEL * K, *near = result + rows * LINE;
    for (int64_t client = 0, next = rows * H; client < clients; client++, bias += 2 * G) {
        pack(panels, weight + client * G * H);
        memset(result, 0, 4 * rows * LINE);
        for (int64_t step = 0; step < steps; step++) {
            int64_t row = (client * steps + (BACKWARD ? steps - 1 - step : step)) * rows, at = (row + client * rows) * H;
            if (!BACKWARD) product(result, h + at, panels, rows, gates + row * G, c + at + next);
            for (int64_t r = 0; r < rows; r++, at += H)
                if (BACKWARD)
                    retreat(gates + (row + r) * G, h + at, c + at, next, slope + (row + r) * H, result + r * LINE,
                            of_states + (2 * client + 1) * next + r * H, of_given + (row + r) * G,
                            of_own + (row + r) * G, near + r * LINE, bias);
                else advance(gates + (row + r) * G, result + r * LINE, bias, h + at, c + at, next);
            int64_t before = (row ? row - rows : 0) * G;
            if (BACKWARD) product(result, near, panels, rows, gates + before, of_given + before);
        }
        for (int64_t r = 0; BACKWARD && r < rows; r++)
            memcpy(of_states + 2 * client * next + r * H, result + r * LINE, 4 * H);
    }
    free(panels);
    return 0;
}
