/* The dropout mask that torch's generator for the CPU would give, many draws at a time.

   An element is kept if the lower 53 bits of two words lie below a bound. */
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic")
#include "twister.h"

enum { PAIRS = 512 };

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
