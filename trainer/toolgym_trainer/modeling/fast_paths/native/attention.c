// Attention on a prefix tree, which reads each key and value where it lies. attention.py checks each argument.
//
// The compiler is given KEY_WIDTH and VALUE_WIDTH, of one head, and GROUP, the query heads for each key head.
// Row r sees the `slots` from starts[r] up to ends[r], or the last `window` of them if that is not 0.

#include <math.h>

#include "numbers.h"

#define CHUNK 256  // keys whose scores are held at once
#define AHEAD 8    // keys that are fetched before their use, since no prefetcher can guess the next slot

static inline void prefetch(const number *values, int width) {
  for (int i = 0; i < width; i += 64 / sizeof(number)) __builtin_prefetch(values + i);
}

// One row's group of query heads, on `count` slots. The softmax is online, as in FlashAttention.
static void attend_group(const float *queries, const number *keys, const number *values, const int64_t *slots,
                         int64_t count, int64_t key_heads, float scale, number *output, float *log_sums) {
  float sums[GROUP][VALUE_WIDTH] = {{0}}, totals[GROUP] = {0}, largest[GROUP], scores[GROUP][CHUNK];
  for (int g = 0; g < GROUP; g++) largest[g] = -INFINITY;
  for (; count > 0; count -= CHUNK, slots += CHUNK) {
    int size = MIN(count, CHUNK);
    for (int k = 0; k < size; k++) {
      const number *key = keys + slots[k] * key_heads * KEY_WIDTH;
      if (k + AHEAD < count) prefetch(keys + slots[k + AHEAD] * key_heads * KEY_WIDTH, KEY_WIDTH);
      prefetch(values + slots[k] * key_heads * VALUE_WIDTH, VALUE_WIDTH);
      for (int g = 0; g < GROUP; g++) {
        float score = 0;
        for (int i = 0; i < KEY_WIDTH; i++) score += queries[g * KEY_WIDTH + i] * widened(key[i]);
        scores[g][k] = score * scale;
      }
    }
    for (int g = 0; g < GROUP; g++) {
      float top = largest[g], total = 0;
      for (int k = 0; k < size; k++) top = scores[g][k] > top ? scores[g][k] : top;
      for (int k = 0; k < size; k++) total += scores[g][k] = exponential(scores[g][k] - top);
      float decay = exponential(largest[g] - top), sum[VALUE_WIDTH];
      for (int i = 0; i < VALUE_WIDTH; i++) sum[i] = sums[g][i] * decay;
      for (int k = 0; k < size; k++) {
        const number *value = values + slots[k] * key_heads * VALUE_WIDTH;
        for (int i = 0; i < VALUE_WIDTH; i++) sum[i] += scores[g][k] * widened(value[i]);
      }
      memcpy(sums[g], sum, sizeof sum);
      totals[g] = totals[g] * decay + total;
      largest[g] = top;
    }
  }
  for (int g = 0; g < GROUP; g++) {
    log_sums[g] = largest[g] + logf(totals[g]);
    for (int i = 0; i < VALUE_WIDTH; i++) output[g * VALUE_WIDTH + i] = rounded(sums[g][i] / totals[g]);
  }
}

void attend(const float *queries, const number *keys, const number *values, const int64_t *slots,
            const int64_t *starts, const int64_t *ends, number *output, float *log_sums, int64_t rows,
            int64_t key_heads, int64_t window, double scale) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t group = 0; group < rows * key_heads; group++) {
    int64_t row = group / key_heads, head = group % key_heads, count = ends[row] - starts[row];
    if (window) count = MIN(count, window);
    attend_group(queries + group * GROUP * KEY_WIDTH, keys + head * KEY_WIDTH, values + head * VALUE_WIDTH,
                 slots + ends[row] - count, count, key_heads, scale, output + group * GROUP * VALUE_WIDTH,
                 log_sums + group * GROUP);
  }
}

// A name with d_ is a gradient, which is added to. With p as a key's weight,
// d_score = p * (d_output . value - d_output . output).
static void group_backward(const float *restrict queries, const number *keys, const number *values,
                           const int64_t *slots, int64_t count, int64_t key_heads, float scale,
                           const number *output, const float *log_sums, const number *d_rounded,
                           float *restrict d_queries, float *restrict d_keys, float *restrict d_values) {
  float d_output[GROUP][VALUE_WIDTH], means[GROUP] = {0}, weights[GROUP][CHUNK], d_scores[GROUP][CHUNK];
  for (int g = 0; g < GROUP; g++)
    for (int i = 0; i < VALUE_WIDTH; i++) {
      d_output[g][i] = widened(d_rounded[g * VALUE_WIDTH + i]);
      means[g] += d_output[g][i] * widened(output[g * VALUE_WIDTH + i]);
    }
  for (; count > 0; count -= CHUNK, slots += CHUNK) {
    int size = MIN(count, CHUNK);
    for (int k = 0; k < size; k++) {
      const number *key = keys + slots[k] * key_heads * KEY_WIDTH;
      const number *value = values + slots[k] * key_heads * VALUE_WIDTH;
      for (int g = 0; g < GROUP; g++) {
        float score = 0, d_weight = 0;
        for (int i = 0; i < KEY_WIDTH; i++) score += queries[g * KEY_WIDTH + i] * widened(key[i]);
        for (int i = 0; i < VALUE_WIDTH; i++) d_weight += d_output[g][i] * widened(value[i]);
        weights[g][k] = score, d_scores[g][k] = d_weight;
      }
    }
    for (int g = 0; g < GROUP; g++) {
      for (int k = 0; k < size; k++) {
        weights[g][k] = exponential(weights[g][k] * scale - log_sums[g]);
        d_scores[g][k] = weights[g][k] * (d_scores[g][k] - means[g]) * scale;
      }
      float sum[KEY_WIDTH] = {0};
      for (int k = 0; k < size; k++) {
        const number *key = keys + slots[k] * key_heads * KEY_WIDTH;
        for (int i = 0; i < KEY_WIDTH; i++) sum[i] += d_scores[g][k] * widened(key[i]);
      }
      for (int i = 0; i < KEY_WIDTH; i++) d_queries[g * KEY_WIDTH + i] += sum[i];
    }
    for (int k = 0; k < size; k++) {
      float *d_key = d_keys + slots[k] * key_heads * KEY_WIDTH;
      float *d_value = d_values + slots[k] * key_heads * VALUE_WIDTH;
      for (int i = 0; i < KEY_WIDTH; i++)
        for (int g = 0; g < GROUP; g++) d_key[i] += d_scores[g][k] * queries[g * KEY_WIDTH + i];
      for (int i = 0; i < VALUE_WIDTH; i++)
        for (int g = 0; g < GROUP; g++) d_value[i] += weights[g][k] * d_output[g][i];
    }
  }
}

// The rows are dealt into `parts`, each with its own d_keys and d_values, so that no sum has two writers.
void attend_backward(const float *queries, const number *keys, const number *values, const int64_t *slots,
                     const int64_t *starts, const int64_t *ends, const number *output, const float *log_sums,
                     const number *d_output, float *d_queries, float *d_keys, float *d_values, int64_t rows,
                     int64_t key_heads, int64_t window, int64_t parts, int64_t slot_count, double scale) {
#pragma omp parallel for collapse(2)
  for (int64_t part = 0; part < parts; part++)
    for (int64_t head = 0; head < key_heads; head++)
      for (int64_t row = part; row < rows; row += parts) {
        int64_t first = (row * key_heads + head) * GROUP, own = part * slot_count * key_heads + head;
        int64_t count = window ? MIN(ends[row] - starts[row], window) : ends[row] - starts[row];
        group_backward(queries + first * KEY_WIDTH, keys + head * KEY_WIDTH, values + head * VALUE_WIDTH,
                       slots + ends[row] - count, count, key_heads, scale, output + first * VALUE_WIDTH,
                       log_sums + first, d_output + first * VALUE_WIDTH, d_queries + first * KEY_WIDTH,
                       d_keys + own * KEY_WIDTH, d_values + own * VALUE_WIDTH);
      }
}
