// A decoder layer's work between its products and its attention, in float32. layers.py checks each argument.
//
// The compiler is given KEY_WIDTH, of one head, and GROUP, the query heads that share a key head.

#include <math.h>

#include "numbers.h"

static inline float inverse_rms(const float *values, int64_t width, float epsilon) {
  float squares = 0;
  for (int64_t i = 0; i < width; i++) squares += values[i] * values[i];
  return 1 / sqrtf(squares / width + epsilon);
}

void rms_norm(const float *states, const float *weight, number *output, int64_t rows, int64_t width,
              double epsilon) {
#pragma omp parallel for if (rows > 64)
  for (int64_t row = 0; row < rows; row++) {
    const float *own = states + row * width;
    float scale = inverse_rms(own, width, epsilon);
    for (int64_t i = 0; i < width; i++) output[row * width + i] = rounded(own[i] * scale * weight[i]);
  }
}

void add(const float *states, const number *change, float *output, int64_t count) {
#pragma omp parallel for if (count > 65536)
  for (int64_t i = 0; i < count; i++) output[i] = states[i] + widened(change[i]);
}

// A row of `joined` is the gates and then the values.
void swiglu(const number *joined, number *output, int64_t rows, int64_t width) {
#pragma omp parallel for if (rows > 8)
  for (int64_t row = 0; row < rows; row++) {
    const number *gates = joined + 2 * row * width, *values = gates + width;
    for (int64_t i = 0; i < width; i++) {
      float gate = widened(gates[i]);
      output[row * width + i] = rounded(gate / (1 + exponential(-gate)) * widened(values[i]));
    }
  }
}

static inline void rotate_head(const number *head, const float *norm, float epsilon, const float *cosines,
                               const float *sines, float *output) {
  float own[KEY_WIDTH];
  for (int i = 0; i < KEY_WIDTH; i++) own[i] = widened(head[i]);
  if (norm) {
    float scale = inverse_rms(own, KEY_WIDTH, epsilon);
    for (int i = 0; i < KEY_WIDTH; i++) own[i] *= scale * norm[i];
  }
  for (int i = 0, j = KEY_WIDTH / 2; j < KEY_WIDTH; i++, j++) {
    output[i] = own[i] * cosines[i] + own[j] * sines[i];
    output[j] = own[j] * cosines[j] + own[i] * sines[j];
  }
}

// Split a row of query, key and value heads, with RoPE on the first two. The norms' weights may be NULL.
// The first half of `sines` is negated.
void rotate(const number *joined, const float *cosines, const float *sines, const float *query_norm,
            const float *key_norm, float *queries, number *keys, number *values, int64_t rows,
            int64_t key_heads, double epsilon) {
  int64_t heads = key_heads * GROUP;
#pragma omp parallel for if (rows > 64)
  for (int64_t row = 0; row < rows; row++) {
    const number *head = joined + row * (heads + 2 * key_heads) * KEY_WIDTH;
    const float *cos = cosines + row * KEY_WIDTH, *sin = sines + row * KEY_WIDTH;
    for (int64_t h = row * heads; h < (row + 1) * heads; h++, head += KEY_WIDTH)
      rotate_head(head, query_norm, epsilon, cos, sin, queries + h * KEY_WIDTH);
    for (int64_t h = row * key_heads; h < (row + 1) * key_heads; h++, head += KEY_WIDTH) {
      float key[KEY_WIDTH];
      rotate_head(head, key_norm, epsilon, cos, sin, key);
      for (int i = 0; i < KEY_WIDTH; i++) keys[h * KEY_WIDTH + i] = rounded(key[i]);
    }
    memcpy(values + row * key_heads * KEY_WIDTH, head, key_heads * KEY_WIDTH * sizeof(number));
  }
}
