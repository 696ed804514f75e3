/* As many floats as one register holds, at any alignment. */
#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define AT(pointer) (*(vector *)(pointer))
#define UNROLLED _Pragma("GCC unroll 32")

typedef float four __attribute__((vector_size(16)));

static inline float total(vector v) {
    union { vector whole; four parts[LANES / 4]; } split = {v};
    four sum = split.parts[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}
