/* torch's generator for the CPU, which is a Mersenne Twister, many words at a time. */
#include <stdint.h>

enum { N = 624, M = 397 };
typedef struct { uint64_t seed; int32_t left, seeded; uint64_t next, words[N]; } State;

static inline uint32_t twisted(uint32_t own, uint32_t next, uint32_t far) {
    return far ^ ((own & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

/* Writes the next `count` words to `out`, and returns how many of `words` are then used. */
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
