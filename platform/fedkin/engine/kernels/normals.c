/* Adds the Gaussian noise that torch's generator for the CPU would give, up to rounding.

   torch draws a uniform number for each element. Box and Muller's transform then takes each block of 16, with radii
   from its first half and angles from its second. A tensor that ends inside a block draws its last 16 anew.
   A tensor of less than a block is drawn in double precision, in pairs whose second half waits in the state. */
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic")
#if defined __AVX512F__ && !defined __clang__
#pragma GCC target("prefer-vector-width=512")
#endif
#include "twister.h"
#include <math.h>
#include <string.h>

enum { BLOCK = 16, HALF = 8, BLOCKS = 64, PAIRS = BLOCKS * HALF };

typedef float Half __attribute__((vector_size(4 * HALF), aligned(4), may_alias));
typedef struct { State state; double unused, spare, unused_too; int32_t has_spare, rest[3]; } Generator;
typedef struct { float *first; int64_t apart, size; } Target; /* a tensor [clients, size] */

static inline float as_float(int32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline int32_t as_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

/* -2 log x for x in (0, 1]. With x = m 2^e and m near 1, log m is a series in s = (m - 1) / (m + 1). */
static inline float minus_twice_log(float x) {
    int32_t exponent = (as_bits(x) - 0x3f3504f3) >> 23; /* These are the bits of 1 / sqrt(2). */
    float m = as_float(as_bits(x) - exponent * (1 << 23));
    float s = (m - 1) / (m + 1);
    float z = s * s;
    float series = 1 + z * (1.f / 3 + z * (1.f / 5 + z * (1.f / 7 + z * (1.f / 9))));
    return -4 * s * series - 1.38629436112f * exponent;
}

/* By Newton's method for the inverse root, since a call of `sqrtf` may set errno and so is not vectorised. */
static inline float root(float x) {
    float inverse = as_float(0x5f375a86 - ((as_bits(x) & 0x7fffffff) >> 1));
    inverse *= 1.5f - 0.5f * x * inverse * inverse;
    inverse *= 1.5f - 0.5f * x * inverse * inverse;
    inverse *= 1.5f - 0.5f * x * inverse * inverse;
    return x * inverse;
}

/* Each word's lower 24 bits are a uniform number. An angle is split into quarter turns and a rest within 45 degrees. */
static void transform(const uint32_t *restrict radii, const uint32_t *restrict angles, float *restrict cosines,
                      float *restrict sines, float deviation, int count) {
    for (int i = 0; i < count; i++) {
        float radius = deviation * root(minus_twice_log(1 - (int32_t)(radii[i] & 0xffffff) * 0x1p-24f));
        int32_t angle = angles[i] & 0xffffff;
        int32_t quarters = (angle + (1 << 21)) >> 22;
        float t = (angle - (quarters << 22)) * (6.28318530718f * 0x1p-24f);
        float z = t * t;
        int32_t sine = as_bits(t * (1 + z * (-1.f / 6 + z * (1.f / 120 + z * (-1.f / 5040 + z * (1.f / 362880))))));
        int32_t cosine = as_bits(1 + z * (-0.5f + z * (1.f / 24 + z * (-1.f / 720 + z * (1.f / 40320)))));
        int32_t swap = (sine ^ cosine) & -(quarters & 1);
        cosines[i] = radius * as_float(cosine ^ swap ^ (uint32_t)((quarters + 1) & 2) << 30);
        sines[i] = radius * as_float(sine ^ swap ^ (uint32_t)(quarters & 2) << 30);
    }
}

static int add_blocks(uint32_t *words, int used, float *out, int64_t blocks, float deviation) {
    uint32_t drawn[2 * PAIRS], radii[PAIRS], angles[PAIRS];
    float cosines[PAIRS], sines[PAIRS];
    for (; blocks > 0; blocks -= BLOCKS, out += BLOCKS * BLOCK) {
        int count = blocks < BLOCKS ? blocks : BLOCKS;
        for (int block = 0; block < count; block++) __builtin_prefetch(out + block * BLOCK, 1, 2);
        used = draw(words, used, drawn, count * BLOCK);
        for (int block = 0; block < count; block++) {
            memcpy(radii + block * HALF, drawn + block * BLOCK, 4 * HALF);
            memcpy(angles + block * HALF, drawn + block * BLOCK + HALF, 4 * HALF);
        }
        transform(radii, angles, cosines, sines, deviation, count * HALF);
        for (int block = 0; block < count; block++) {
            *(Half *)(out + block * BLOCK) += *(Half *)(cosines + block * HALF);
            *(Half *)(out + block * BLOCK + HALF) += *(Half *)(sines + block * HALF);
        }
    }
    return used;
}

static int add_to_large(uint32_t *words, int used, float *out, int64_t size, float deviation) {
    int64_t rest = size % BLOCK;
    if (!rest) return add_blocks(words, used, out, size / BLOCK, deviation);
    used = add_blocks(words, used, out, size / BLOCK - 1, deviation);
    float last_whole[BLOCK] = {0}; /* All of it but the first `rest` is drawn anew. */
    used = add_blocks(words, used, last_whole, 1, deviation);
    for (int i = 0; i < rest; i++) out[size - rest - BLOCK + i] += last_whole[i];
    uint32_t unused[BLOCK];
    used = draw(words, used, unused, rest);
    return add_blocks(words, used, out + size - BLOCK, 1, deviation);
}

static double uniform(const uint32_t *pair) { return ((uint64_t)(pair[0] & 0x1fffff) << 32 | pair[1]) * 0x1p-53; }

static int add_to_small(Generator *generator, uint32_t *words, int used, float *out, int64_t size, float deviation) {
    for (int64_t i = 0; i < size; i++) {
        if (generator->has_spare) {
            out[i] += deviation * generator->spare;
        } else {
            uint32_t drawn[4];
            used = draw(words, used, drawn, 4);
            double angle = 2 * M_PI * uniform(drawn), radius = sqrt(-2 * log1p(-uniform(drawn + 2)));
            out[i] += deviation * radius * cos(angle);
            generator->spare = radius * sin(angle);
        }
        generator->has_spare = !generator->has_spare;
    }
    return used;
}

/* Each client draws from its own generator, for its part of each of `count` tensors in turn. */
int run(Generator *generators, const float *deviations, int64_t clients, const Target *targets, int64_t count) {
    for (int64_t client = 0; client < clients; client++) {
        State *state = &generators[client].state;
        uint32_t words[N];
        int used = N + 1 - state->left;
        for (int i = 0; i < N; i++) words[i] = state->words[i];
        for (const Target *target = targets; target < targets + count; target++) {
            float *out = target->first + client * target->apart;
            if (target->size >= BLOCK) used = add_to_large(words, used, out, target->size, deviations[client]);
            else used = add_to_small(generators + client, words, used, out, target->size, deviations[client]);
        }
        for (int i = 0; i < N; i++) state->words[i] = words[i];
        state->left = N + 1 - used;
        state->next = used;
    }
    return 0;
}
