// The update's passes over its largest tensors: the logits, and the weights. update.py checks each argument.

#include <math.h>

#include "numbers.h"

// With z = logits * scale and p = softmax(z): each row's log(sum(exp(z))), and its entropy.
void statistics(const number *logits, float *log_sums, float *entropies, int64_t rows, int64_t width,
                double scale) {
#pragma omp parallel for
  for (int64_t row = 0; row < rows; row++) {
    const number *own = logits + row * width;
    float top = -INFINITY, factor = scale, total = 0, weighted = 0;
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < width; i++) top = widened(own[i]) > top ? widened(own[i]) : top;
    for (int64_t i = 0; i < width; i++) {
      float shifted = bounded((widened(own[i]) - top) * factor), weight = exponential(shifted);
      total += weight;
      weighted += weight * shifted;
    }
    log_sums[row] = top * scale + log(total);
    entropies[row] = log(total) - weighted / total;
  }
}

// Overwrite the logits with p * (a + b * (log(p) + entropy)), where `factors` has each row's a and b.
void spread(number *logits, const float *log_sums, const float *entropies, const float *factors, int64_t rows,
            int64_t width, double scale) {
#pragma omp parallel for
  for (int64_t row = 0; row < rows; row++) {
    number *own = logits + row * width;
    float factor = scale, log_sum = log_sums[row], b = factors[2 * row + 1];
    float a = factors[2 * row] + b * entropies[row];
    for (int64_t i = 0; i < width; i++) {
      float logprob = bounded(widened(own[i]) * factor - log_sum);
      own[i] = rounded(exponential(logprob) * (a + b * logprob));
    }
  }
}

// As rounding.py does. The thresholds repeat after `period` weights.
void dither(const uint32_t *weights, const uint32_t *thresholds, uint16_t *output, int64_t count,
            int64_t period) {
#pragma omp parallel for
  for (int64_t start = 0; start < count; start += period)
    for (int64_t i = 0; i < MIN(period, count - start); i++)
      output[start + i] = (weights[start + i] + thresholds[i]) >> 16;
}
