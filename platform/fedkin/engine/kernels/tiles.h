/* Products of small matrices of any size, a tile at a time. Nothing is repacked, so they suit what lies in the cache. */
#include "vector.h"
#include <stdint.h>
#include <string.h>

#ifndef TALL
#define TALL 5
#endif
#define WIDE (LANES * 5 / 4 / TALL) /* vectors, so that the sums fit in the registers */

typedef struct { const float *at; int64_t down, across; } Matrix;

/* c ← sums, or else c ← old + rate·sums − decay·old + pull·(anchor − old). Those two lie in memory as c does.
   Meanwhile, each step of a tile fetches `pace` more bytes of what is wanted `soon`. */
typedef struct { int add; float rate, decay, pull; const float *old, *anchor; const char *soon[2]; int pace; } Blend;
static const Blend STORE = {0};

INLINE vector blended(const Blend how, int64_t at, vector sums, int lanes) {
    if (!how.add) return sums;
    vector old = load(how.old + at, lanes), change = how.rate * sums;
    if (how.anchor) change += how.pull * (load(how.anchor + at, lanes) - old);
    if (how.decay) change -= how.decay * old;
    return old + change;
}

INLINE void tile(float *c, int64_t line, int64_t at, Matrix a, Matrix b, int64_t m, int64_t k, const Blend how,
                 const int wide, int last) {
    vector sums[TALL][WIDE] = {0};
    int64_t rows[TALL];
    UNROLLED for (int i = 0; i < TALL; i++) rows[i] = (i < m ? i : 0) * a.down;
    for (int64_t ahead = 0; k--; a.at += a.across, b.at += b.down, ahead += how.pace) {
        UNROLLED for (int s = 0; s < 2; s++) if (how.pace) __builtin_prefetch(how.soon[s] + ahead, 0, 2);
        vector other[WIDE];
        UNROLLED for (int j = 0; j < wide; j++) other[j] = load(b.at + j * LANES, j + 1 < wide ? LANES : last);
        UNROLLED for (int i = 0; i < TALL; i++)
            UNROLLED for (int j = 0; j < wide; j++) sums[i][j] += a.at[rows[i]] * other[j];
    }
    UNROLLED for (int i = 0; i < TALL; i++, at += line)
        UNROLLED for (int j = 0; j < wide; j++) {
            int lanes = j + 1 < wide ? LANES : last;
            if (i < m) store(c + at + j * LANES, blended(how, at + j * LANES, sums[i][j], lanes), lanes);
        }
}

/* a [m, k] · b [k, n] into c, whose rows are `line` apart. The rows of b are contiguous. */
INLINE void multiply(float *c, int64_t line, Matrix a, Matrix b, int64_t m, int64_t k, int64_t n, const Blend how) {
    int64_t down = (m + TALL - 1) / TALL, across = (n + WIDE * LANES - 1) / (WIDE * LANES);
    int by_rows = m > k; /* the larger of b and c is swept once, in the order of its memory */
    for (int64_t outer = 0; outer < (by_rows ? down : across); outer++)
        for (int64_t inner = 0; inner < (by_rows ? across : down); inner++) {
            int64_t i = (by_rows ? outer : inner) * TALL, j = (by_rows ? inner : outer) * WIDE * LANES, left = n - j;
            Matrix rows = {a.at + i * a.down, a.down, a.across}, columns = {b.at + j, b.down, 1};
            if (left >= WIDE * LANES) tile(c, line, i * line + j, rows, columns, m - i, k, how, WIDE, LANES);
            else
                for (; left > 0; left -= LANES, j += LANES, columns.at += LANES)
                    tile(c, line, i * line + j, rows, columns, m - i, k, how, 1, left < LANES ? left : LANES);
        }
}

#define EIGHT(o) o, o + 2, o + 4, o + 6, o + 8, o + 10, o + 12, o + 14
#if LANES == 16
#define EVERY_OTHER(o) EIGHT(o), EIGHT(o + 16)
#else
#define EVERY_OTHER(o) EIGHT(o)
#endif
#ifdef __clang__
#define PICK(a, b, o) __builtin_shufflevector(a, b, EVERY_OTHER(o))
#else
#define PICK(a, b, o) __builtin_shuffle(a, b, (integers){EVERY_OTHER(o)})
#endif

INLINE void add_dots(vector *sums, const float **a, const float **b, int64_t at, int lanes) {
    vector other[WIDE];
    UNROLLED for (int j = 0; j < WIDE; j++) other[j] = load(b[j] + at, lanes);
    UNROLLED for (int i = 0; i < TALL; i++) {
        vector own = load(a[i] + at, lanes);
        IN_REGISTER(own);
        UNROLLED for (int j = 0; j < WIDE; j++) sums[i * WIDE + j] += own * other[j];
    }
}

/* c [m, n] = a [m, k] · bᵀ for b [n, k], all contiguous. */
static inline void dots(float *c, const float *a, const float *b, int64_t m, int64_t k, int64_t n) {
    for (int64_t column = 0; column < n; column += WIDE)
        for (int64_t row = 0; row < m; row += TALL) {
            const float *rows[TALL], *columns[WIDE];
            UNROLLED for (int i = 0; i < TALL; i++) rows[i] = a + (row + i < m ? row + i : row) * k;
            UNROLLED for (int j = 0; j < WIDE; j++) columns[j] = b + (column + j < n ? column + j : column) * k;
            vector sums[TALL * WIDE] = {0};
            int64_t at = 0;
            for (; at + LANES <= k; at += LANES) add_dots(sums, rows, columns, at, LANES);
            if (at < k) add_dots(sums, rows, columns, at, k - at);
            int count = TALL * WIDE; /* neighbours are added until each vector's total is one float, and in order */
            UNROLLED for (int span = 1; span < LANES; span *= 2, count = (count + 1) / 2)
                UNROLLED for (int v = 0; v < count; v += 2) {
                    vector first = sums[v], second = sums[v + 1 < count ? v + 1 : v];
                    sums[v / 2] = PICK(first, second, 0) + PICK(first, second, 1);
                }
            float totals[2 * LANES];
            AT(totals) = sums[0], AT(totals + LANES) = sums[1];
            UNROLLED for (int i = 0; i < TALL; i++) {
                float *to = c + (row + i) * n + column;
                if (row + i >= m) break;
                if (column + WIDE <= n) memcpy(to, totals + i * WIDE, 4 * WIDE);
                else memcpy(to, totals + i * WIDE, 4 * (n - column));
            }
        }
}
