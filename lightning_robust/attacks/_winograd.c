/* 3x3 convolution with stride 1 and padding 1 on channels-last float32, by Winograd's F(4x4, 3x3).
 *
 * Each 4x4 tile of the output is A' [sum over channels of U * (B' d B)] A, where d is the 6x6 input patch and U the
 * transformed kernel (Lavin and Gray, 2016). That takes 36 multiplications where the direct form takes 144. Tiles go
 * through all three stages in small blocks, so the transformed data never leaves the cache.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

enum {
    POINTS = 36,             /* values in a transformed patch */
    GROUP = 16,              /* output channels computed together; both channel counts are multiples of it */
    VECTORS = GROUP / LANES,
    ROWS = 12 / VECTORS,     /* tiles multiplied together: 12 sums fit in the registers */
    BLOCK = 24,              /* tiles transformed together */
};

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES), aligned(4)));
typedef struct { int64_t height, width, in_channels, out_channels; } Shape;
typedef struct { int64_t image, top, left; } Tile;

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")

INLINE Tile locate(Shape shape, int64_t index) {
    int64_t down = (shape.height + 3) / 4, across = (shape.width + 3) / 4;
    return (Tile){index / (down * across), index / across % down * 4, index % across * 4};
}

INLINE vec where_positive(vec test, vec value) { return (vec)((test > 0) & (mask)value); }

INLINE void times_b(const vec d[6], vec *out, int64_t stride) {
    vec even4 = d[4] - 4 * d[2], odd4 = d[3] - 4 * d[1], even1 = d[4] - d[2], odd1 = d[3] - d[1];
    out[0] = 4 * (d[0] - d[2]) + even1;
    out[stride] = even4 + odd4;
    out[2 * stride] = even4 - odd4;
    out[3 * stride] = even1 + 2 * odd1;
    out[4 * stride] = even1 - 2 * odd1;
    out[5 * stride] = d[5] - d[3] - 4 * odd1;
}

INLINE void times_a(const vec *m, int64_t stride, vec out[4]) {
    vec sum1 = m[stride] + m[2 * stride], gap1 = m[stride] - m[2 * stride];
    vec sum2 = m[3 * stride] + m[4 * stride], gap2 = m[3 * stride] - m[4 * stride];
    out[0] = m[0] + sum1 + sum2;
    out[1] = gap1 + 2 * gap2;
    out[2] = sum1 + 4 * sum2;
    out[3] = gap1 + 8 * gap2 + m[5 * stride];
}

/* Fills patch[POINTS][in_channels]. With a gate, inputs count only where the gate is positive. */
INLINE void transform_input(Shape shape, Tile tile, const float *input, const float *gate, const float *zero_row,
                            float *patch) {
    const int64_t vectors = shape.in_channels / LANES;
    const vec *rows[6], *gates[6];
    UNROLLED for (int row = 0; row < 6; row++) {
        int64_t y = tile.top + row - 1, start = (tile.image * shape.height + y) * shape.width * shape.in_channels;
        int inside = y >= 0 && y < shape.height;
        rows[row] = (const vec *)(inside ? input + start : zero_row);
        gates[row] = (const vec *)(inside && gate ? gate + start : zero_row);
    }
    for (int64_t v = 0; v < vectors; v++) {
        vec half[6][6], line[6];
        for (int column = 0; column < 6; column++) {
            int64_t x = tile.left + column - 1, at = x * vectors + v;
            if (x < 0 || x >= shape.width) {
                UNROLLED for (int row = 0; row < 6; row++) half[row][column] = (vec){0};
                continue;
            }
            UNROLLED for (int row = 0; row < 6; row++)
                line[row] = gate ? where_positive(gates[row][at], rows[row][at]) : rows[row][at];
            times_b(line, &half[0][column], 6);
        }
        for (int row = 0; row < 6; row++) times_b(half[row], (vec *)patch + row * 6 * vectors + v, vectors);
    }
}

/* One point of ROWS patches times kernel[channels][GROUP], into products[ROWS][POINTS][GROUP]. */
INLINE void multiply(int64_t channels, const float *patches, const vec *kernel, vec *products) {
    vec sums[ROWS][VECTORS] = {0};
    for (int64_t channel = 0; channel < channels; channel++)
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[row][v] += patches[row * POINTS * channels + channel] * kernel[channel * VECTORS + v];
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++) products[row * POINTS * VECTORS + v] = sums[row][v];
}

/* Writes one group of a tile's channels. `bias` and `output` point at that group. */
INLINE void transform_output(Shape shape, Tile tile, const vec *products, const float *bias, int relu, float *output) {
    const int64_t rows = shape.height - tile.top, columns = shape.width - tile.left, step = shape.out_channels / LANES;
    vec *corner = (vec *)output + ((tile.image * shape.height + tile.top) * shape.width + tile.left) * step;
    for (int v = 0; v < VECTORS; v++) {
        vec half[6][4], line[4], shift = bias ? ((const vec *)bias)[v] : (vec){0};
        for (int column = 0; column < 6; column++) times_a(products + column * VECTORS + v, 6 * VECTORS, half[column]);
        for (int row = 0; row < 4 && row < rows; row++) {
            times_a(&half[0][row], 4, line);
            UNROLLED for (int column = 0; column < 4; column++) {
                vec value = line[column] + shift;
                /* Cleared where negative rather than kept where positive, so that a NaN stays a NaN. */
                if (relu) value = (vec)(~(value < 0) & (mask)value);
                if (column < columns) corner[(row * shape.width + column) * step + v] = value;
            }
        }
    }
}

/* kernel is [out_channels / GROUP][POINTS][in_channels][GROUP]. gate and bias may be null. Returns 0 on success. */
int convolve(const float *input, const float *gate, const float *kernel, const float *bias, float *output,
             int64_t images, int64_t height, int64_t width, int64_t in_channels, int64_t out_channels,
             int64_t relu, int64_t threads) {
    const Shape shape = {height, width, in_channels, out_channels};
    const int64_t tiles = images * ((height + 3) / 4) * ((width + 3) / 4), patch_size = POINTS * in_channels;
    float *zero_row = calloc(width * in_channels, sizeof(float));
    if (!zero_row) return 1;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        float *patches = aligned_alloc(64, sizeof(float) * BLOCK * (patch_size + POINTS * GROUP));
        failed = !patches;
#pragma omp for schedule(static)
        for (int64_t first = 0; first < tiles; first += BLOCK) {
            if (!patches) continue;
            vec *products = (vec *)(patches + BLOCK * patch_size);
            const int count = tiles - first < BLOCK ? tiles - first : BLOCK;
            Tile places[BLOCK];
            for (int t = 0; t < count; t++) {
                places[t] = locate(shape, first + t);
                if (gate) transform_input(shape, places[t], input, gate, zero_row, patches + t * patch_size);
                else transform_input(shape, places[t], input, NULL, zero_row, patches + t * patch_size);
            }
            memset(patches + count * patch_size, 0, sizeof(float) * (BLOCK - count) * patch_size);
            for (int64_t group = 0; group < out_channels; group += GROUP) {
                for (int point = 0; point < POINTS; point++)
                    for (int t = 0; t < count; t += ROWS)
                        multiply(in_channels, patches + t * patch_size + point * in_channels,
                                 (const vec *)(kernel + group * patch_size + point * in_channels * GROUP),
                                 products + (t * POINTS + point) * VECTORS);
                for (int t = 0; t < count; t++)
                    transform_output(shape, places[t], products + t * POINTS * VECTORS, bias ? bias + group : NULL,
                                     relu, output + group);
            }
        }
        free(patches);
    }
    free(zero_row);
    return failed;
}
