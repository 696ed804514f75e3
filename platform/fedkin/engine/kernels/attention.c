/* softmax(scale·q·kᵀ + mask) · noise · v, or its gradients, a head at a time, with its scores in the cache. */
#define TALL (LANES == 16 ? 10 : 5)
#include "tiles.h"
#include <math.h>
#include <stdlib.h>

typedef struct { int64_t query, key, value, mask, slope; } Places;

INLINE void product(float *c, Matrix a, Matrix b, int64_t m, int64_t k, int64_t n) {
    multiply(c, n, a, b, m, k, n, STORE);
}

INLINE Matrix transposed(float *to, Matrix from, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++) to[j * rows + i] = from.at[i * from.down + j];
    return (Matrix){to, rows, 1};
}

/* A row that may attend to nothing gets zeros, as in torch. */
INLINE void softmax(float *row, const float *mask, float scale, int64_t count) {
    vector largest = ZERO - INFINITY, sums = ZERO, place;
    UNROLLED for (int lane = 0; lane < LANES; lane++) place[lane] = lane;
    EACH(i, count) {
        vector score = GET(row) * scale;
        if (mask) score += GET(mask);
        PUT(row, score), largest = CHOOSE((score > largest) & (place < (float)lanes), score, largest);
    }
    float most = greatest(largest);
    EACH(i, count) {
        vector power, gap = GET(row) - (most > -INFINITY ? most : 0), rest = exponential(gap, &power);
        vector share = CHOOSE((gap < -60) | (place >= (float)lanes), ZERO, power * rest + power);
        PUT(row, share), sums += share;
    }
    float sum = total(sums), factor = sum == 0 ? 0 : 1 / sum;
    EACH(i, count) PUT(row, GET(row) * factor);
}

/* `starts` has each head's places in the five operands, and `lines` the distances between their rows.
   shares, noise: [heads, queries, keys]. mask and noise may be NULL. With a slope, `out` is the query's gradient. */
int run(const float *query, const float *key, const float *value, const float *mask, const float *slope,
        const Places *starts, const Places *lines, const float *scale, const float *noise, float *shares, int64_t heads,
        float *out, float *of_key, float *of_value) {
    const int64_t queries = QUERIES, keys = KEYS, width = WIDTH, outputs = OUTPUTS, size = queries * keys;
    float *scratch = malloc(4 * (size + keys * (width > outputs ? width : outputs)));
    if (!scratch) return 1;
    for (int64_t head = 0; head < heads; head++, starts++, shares += size, noise += noise ? size : 0) {
        Matrix q = {query + starts->query, lines->query, 1}, k = {key + starts->key, lines->key, 1};
        Matrix v = {value + starts->value, lines->value, 1}, d = {slope + starts->slope, lines->slope, 1};
        if (!slope) {
            product(shares, q, transposed(scratch + size, k, keys, width), queries, width, keys);
            for (int64_t row = 0; row < queries; row++)
                softmax(shares + row * keys, mask ? mask + starts->mask + row * lines->mask : NULL, *scale, keys);
        }
        if (noise) EACH(i, size) PUT(scratch, GET(shares) * GET(noise));
        const float *kept = noise ? scratch : shares;
        if (!slope) {
            product(out + head * queries * outputs, (Matrix){kept, keys, 1}, v, queries, keys, outputs);
            continue;
        }
        product(of_value + head * keys * outputs, (Matrix){kept, 1, keys}, d, keys, queries, outputs);
        product(scratch, d, transposed(scratch + size, v, keys, outputs), queries, outputs, keys);
        if (noise) EACH(i, size) PUT(scratch, GET(scratch) * GET(noise));
        for (int64_t at = 0; at < size; at += keys) {
            vector sums = ZERO;
            EACH(i, keys) sums += GET(scratch + at) * GET(shares + at);
            float mean = total(sums);
            EACH(i, keys) PUT(scratch + at, (GET(scratch + at) - mean) * GET(shares + at) * *scale);
        }
        product(out + head * queries * width, (Matrix){scratch, keys, 1}, k, queries, keys, width);
        product(of_key + head * keys * width, (Matrix){scratch, 1, keys}, q, keys, queries, width);
    }
    free(scratch);
    return 0;
}
