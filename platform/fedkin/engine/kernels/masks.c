/* The dropout mask that torch's generator for the CPU would give, many draws at a time.

   It is a Mersenne Twister, and an element is kept if the lower 53 bits of two words lie below a bound. */
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic")
#include <stdint.h>

enum { N = 624, M = 397, PAIRS = 512 };
typedef struct { uint64_t seed; int32_t left, seeded; uint64_t next, words[N]; } State;

static inline uint32_t twisted(uint32_t own, uint32_t next, uint32_t far) {
    return far ^ ((own & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

static int draw(uint32_t *restrict words, int used, uint32_t *restrict out, int count) {
    for (int some; count; count -= some, out += some, used += some) {
        if (used == N) {
            for (int i = 0; i < N - M; i++) words[i] = twisted(words[i], words[i + 1], words[i + M]);
            for (int i = N - M; i < N - 1; i++) words[i] = twisted(words[i], words[i + 1], words[i + M - N]);
            words[N - 1] = twisted(words[N - 1], words[0], words[M - 1]), used = 0;
        }
        some = count < N - used ? count : N - used;
        for (int i = 0; i < some; i++) {
            uint32_t y = words[used + i];
            y ^= y >> 11, y ^= y << 7 & 0x9d2c5680, y ^= y << 15 & 0xefc60000;
            out[i] = y ^ y >> 18;
        }
    }
    return used;
}

/* The first `length` floats of each of `lines` become 0 or `*kept`, and the rest 0. */
int run(State *state, float *restrict mask, const float *kept, int64_t bound, int64_t lines, int64_t line,
        int64_t length) {
    uint32_t words[N], drawn[2 * PAIRS], high = bound >> 32, low = bound;
    int used = N + 1 - state->left;
    float value = *kept;
    for (int i = 0; i < N; i++) words[i] = state->words[i];
    for (; lines--; mask += line) {
        for (int64_t start = 0; start < length; start += PAIRS) {
            int count = length - start < PAIRS ? length - start : PAIRS;
            used = draw(words, used, drawn, 2 * count);
            for (int i = 0; i < count; i++) {
                uint32_t first = drawn[2 * i] & 0x1fffff;
                mask[start + i] = (first < high) | ((first == high) & (drawn[2 * i + 1] < low)) ? value : 0;
            }
        }
        for (int64_t i = length; i < line; i++) mask[i] = 0;
    }
    for (int i = 0; i < N; i++) state->words[i] = words[i];
    state->left = N + 1 - used, state->next = used;
    return 0;
}
