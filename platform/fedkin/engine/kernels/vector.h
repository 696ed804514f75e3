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

typedef int integers __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline))
#define CHOOSE(mask, a, b) ((vector)(((integers)(a) & (mask)) | ((integers)(b) & ~(mask))))
#define ZERO ((vector){0})
/* Over `count` floats, with `lanes` of them in the vector at `i`. */
#define EACH(i, count) \
    for (long i = 0, lanes; lanes = (count) - i < LANES ? (count) - i : LANES, lanes > 0; i += LANES)

/* The first so many lanes alone, with zeros for the rest. */
#if defined __AVX512F__ && LANES == 16
#define IN_REGISTER(v) __asm__("" : "+v"(v)) /* else the compiler reads it from memory for each use */
INLINE vector load(const float *from, int lanes) {
    if (__builtin_constant_p(lanes) && lanes == LANES) return AT(from);
    return __builtin_ia32_loadups512_mask(from, ZERO, (1 << lanes) - 1);
}
INLINE void store(float *to, vector v, int lanes) { __builtin_ia32_storeups512_mask(to, v, (1 << lanes) - 1); }
#else
#define IN_REGISTER(v)
INLINE vector load(const float *from, int lanes) {
    if (lanes == LANES) return AT(from);
    vector v = {0};
    UNROLLED for (int i = 0; i < LANES - 1; i++) v[i] = i < lanes ? from[i] : 0;
    return v;
}
INLINE void store(float *to, vector v, int lanes) {
    if (lanes == LANES) AT(to) = v;
    else UNROLLED for (int i = 0; i < LANES - 1; i++) if (i < lanes) to[i] = v[i];
}
#endif
