// The type of the products' inputs and outputs, and of the cache. The compiler is given BFLOAT16, as 0 or 1.

#include <stdint.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))

#if BFLOAT16
typedef uint16_t number;

static inline float widened(number value) {
  uint32_t bits = (uint32_t)value << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

// To the nearest, and at a tie to the even one.
static inline number rounded(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}
#else
typedef float number;
static inline float widened(number value) { return value; }
static inline number rounded(float value) { return value; }
#endif

// Past these bounds an exponential counts for nothing, and products with it could be subnormal, which is slow.
static inline float bounded(float x) { return x < -60 ? -60 : x > 60 ? 60 : x; }

// libm's would keep its loop from being vectorised. This is 2^n * exp(r), by Taylor's series for |r| < 0.35.
static inline float exponential(float x) {
  x = bounded(x);
  float power = x * 1.44269504f;
  int32_t n = (int32_t)(power + 127.5f) - 127;
  float r = (power - n) * 0.693147181f, scale;
  uint32_t bits = (uint32_t)(n + 127) << 23;
  memcpy(&scale, &bits, sizeof scale);
  float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  return scale * (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail))));
}
