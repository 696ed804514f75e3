/* Between images [count, height, width, channels] and spectra [POINTS², count × patches, channels].

   A patch of SIDE² places starts every STRIDE, from `top` and `left` outside the image. MATRIX [POINTS, SIDE] is
   applied along both of its axes. TRANSPOSED goes the other way, and adds where patches overlap.
   LANES divides the channels. */
#include "vector.h"
#include <stdint.h>
#include <string.h>

static const float matrix[POINTS][SIDE] = MATRIX;
enum { FROM = TRANSPOSED ? POINTS : SIDE, TO = TRANSPOSED ? SIDE : POINTS };

INLINE void apply(vector *to, int to_apart, const vector *from) {
    UNROLLED for (int i = 0; i < TO; i++) {
        vector sum = -ZERO;
        UNROLLED for (int j = 0; j < FROM; j++) {
            float factor = TRANSPOSED ? matrix[j][i] : matrix[i][j];
            if (factor) sum += factor * from[j];
        }
        to[i * to_apart] = sum;
    }
}

int run(float *images, float *spectra, int64_t count, int64_t height, int64_t width, int64_t channels, int64_t down,
        int64_t across, int64_t top, int64_t left, int64_t apart) {
    for (; count--; images += height * width * channels) {
        if (TRANSPOSED && SIDE > STRIDE) memset(images, 0, 4 * height * width * channels);
        for (int64_t patch = 0; patch < down * across; patch++, spectra += channels) {
            int64_t y = patch / across * STRIDE - top, x = patch % across * STRIDE - left;
            for (int64_t c = 0; c < channels; c += LANES) {
                vector line[FROM], half[TO][FROM], done[TO];
                for (int i = 0; i < FROM; i++) {
                    UNROLLED for (int j = 0; j < FROM; j++) {
                        line[j] = ZERO;
                        if (TRANSPOSED) line[j] = AT(spectra + (i * POINTS + j) * apart + c);
                        else if ((uint64_t)(y + i) < height && (uint64_t)(x + j) < width)
                            line[j] = AT(images + ((y + i) * width + x + j) * channels + c);
                    }
                    apply(&half[0][i], FROM, line);
                }
                for (int j = 0; j < TO; j++) {
                    apply(done, 1, half[j]);
                    UNROLLED for (int i = 0; i < TO; i++) {
                        int64_t at = ((y + i) * width + x + j) * channels + c;
                        if (!TRANSPOSED) AT(spectra + (i * POINTS + j) * apart + c) = done[i];
                        else if ((uint64_t)(y + i) >= height || (uint64_t)(x + j) >= width) continue;
                        else if (SIDE > STRIDE) AT(images + at) += done[i];
                        else AT(images + at) = done[i];
                    }
                }
            }
        }
    }
    return 0;
}
