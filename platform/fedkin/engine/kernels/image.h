/* One client's image under a convolution. The sizes are macros:
     H, W, CI   the image      KH, KW, CO   the kernel      SH, SW, PH, PW   stride and padding */
#include <stdint.h>
#include <string.h>

enum {
    OH = (H + 2 * PH - KH) / SH + 1,
    OW = (W + 2 * PW - KW) / SW + 1,
    LINE = (W + 2 * PW) * CI, /* of the padded image */
    ROW = KW * CI,            /* one row of a patch is contiguous */
};

/* From x [rows, H, W, clients, CI] to the inside of a padded image. */
static inline void gather(float *image, const float *x, int64_t row, int64_t client, int64_t clients) {
    for (int y = 0; y < H; y++)
        for (int i = 0; i < W; i++)
            memcpy(image + (y + PH) * LINE + (i + PW) * CI, x + (((row * H + y) * W + i) * clients + client) * CI, 4 * CI);
}
