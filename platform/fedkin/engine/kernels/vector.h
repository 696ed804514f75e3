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
#define GET(pointer) load((pointer) + i, lanes)
#define PUT(pointer, value) store((pointer) + i, value, lanes)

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

/* eˣ = power · (1 + the result), to float32's precision, for x within ±87. NaN stays. */
INLINE vector exponential(vector x, vector *power) {
    vector shifted = x * 1.44269504f + 12583039.f, twos = shifted - 12583039.f; /* 1.5·2²³ + 127 rounds it */
    vector r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    vector series = ((((r * (1 / 5040.f) + 1 / 720.f) * r + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f) * r + 0.5f;
    *power = (vector)((integers)shifted << 23);
    return series * r * r + r;
}

/* None may be NaN. */
INLINE float greatest(vector v) {
    typedef int quartet __attribute__((vector_size(16)));
    union { vector whole; four parts[LANES / 4]; } split = {v};
    four most = split.parts[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) {
        quartet wins = split.parts[i] > most;
        most = (four)(((quartet)split.parts[i] & wins) | ((quartet)most & ~wins));
    }
    float left = most[0] > most[1] ? most[0] : most[1], right = most[2] > most[3] ? most[2] : most[3];
    return left > right ? left : right;
}
