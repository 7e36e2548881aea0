// A linear layer for few rows. It fetches the next weights from memory while it multiplies the present ones.
//
// A word is one float32 or two bfloat16s, and a row of inputs is `depth` words. The weights are in panels of
// COLUMNS outputs, each as (depth, COLUMNS) words. A tile is a few rows by a panel, and fills the registers.

#include "numbers.h"

#ifdef __AVX512F__
#include <immintrin.h>
#define LANES 16
#define TILE 8
#else
#define LANES 8
#define TILE 6
#endif
#define COLUMNS (2 * LANES)
#define BLOCK 192  // rows that stay in the cache while every panel passes

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

#if BFLOAT16
#define MULTIPLY_ADD(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#else
#define MULTIPLY_ADD(sum, a, b) ((sum) + (floats)(a) * (floats)(b))
#endif

int columns(void) { return COLUMNS; }

// It is inlined, so that `rows` is a constant.
static inline __attribute__((always_inline)) void tile(int rows, const uint32_t *inputs, const words *panel,
                                                       int64_t depth, const char *ahead, int64_t stride,
                                                       float *results) {
  floats sums[TILE][2] = {0};
  for (int64_t k = 0; k < depth; k++) {
    __builtin_prefetch(ahead + k * stride, 0, 2);
    for (int r = 0; r < rows; r++) {
      words input = inputs[r * depth + k] + (words){0};
      for (int half = 0; half < 2; half++)
        sums[r][half] = MULTIPLY_ADD(sums[r][half], input, panel[2 * k + half]);
    }
  }
  memcpy(results, sums, rows * sizeof sums[0]);
}

// `bias` is padded to whole panels, as the weights are.
void product(const uint32_t *inputs, const words *weights, const float *bias, number *outputs, int64_t rows,
             int64_t depth, int64_t width) {
#pragma omp parallel for collapse(2)
  for (int64_t first = 0; first < rows; first += BLOCK)
    for (int64_t column = 0; column < width; column += COLUMNS) {
      int64_t count = MIN(BLOCK, rows - first), stride = 2 * sizeof(words) / ((count + TILE - 1) / TILE), r = 0;
      const words *panel = weights + column / LANES * depth;
      const char *ahead = (const char *)(panel + 2 * depth);  // each tile fetches its share of the next panel
      float results[BLOCK][COLUMNS];
#define TILES_OF(size)                                        \
  for (; r + size <= count; r += size, ahead += stride * depth) \
    tile(size, inputs + (first + r) * depth, panel, depth, ahead, stride, results[r]);
      TILES_OF(TILE) TILES_OF(4) TILES_OF(2) TILES_OF(1)
      for (r = 0; r < count; r++) {
        number row[COLUMNS], *target = outputs + (first + r) * width + column;
        for (int i = 0; i < COLUMNS; i++) row[i] = rounded(results[r][i] + bias[column + i]);
        if (column + COLUMNS <= width) memcpy(target, row, sizeof row);
        else memcpy(target, row, (width - column) * sizeof(number));
      }
    }
}
