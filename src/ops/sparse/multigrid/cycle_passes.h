// The loop bodies of a cycle.
#pragma once

#include <cstdint>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

/// out = x + factor * (b - y), where a vector that is null counts as 0. `out` may be any of them.
struct Relax {
  float* out;
  const float* x;
  float factor;
  const float* b = nullptr;
  const float* y = nullptr;

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t /*part*/) const {
    store(i, y == nullptr ? 0 : y[i]);
  }
  RABBET_HOST_DEVICE void store(int64_t i, float of_y) const {
    out[i] = (x == nullptr ? 0 : x[i]) + factor * ((b == nullptr ? 0 : b[i]) - of_y);
  }
};

namespace gpu {
/// `relax` with y = matrix @ vector, in one kernel. A team takes each line, so no row may be very
/// long. `vector` must not be relax.out.
void multiply_and_relax(const Bsr& matrix, const float* vector, const Relax& relax,
                        const Queue& queue);
}  // namespace gpu

/// The way between the caller's vectors and the first level's, which float32 must hold.
struct Boundary {
  static constexpr int kFractionBits = 52;
  static constexpr int32_t kBias = 1023;

  const double* weights;
  int64_t side;
  Reals outer;
  float* inner;
  int32_t* exponent;  ///< The largest in W r, with its bias.

  /// An element of W r.
  [[nodiscard]] RABBET_HOST_DEVICE double weighed(int64_t node, int32_t line) const {
    const double* w = weights + (node * side + line) * side;
    double sum = 0;
    for (int64_t c = 0; c <= line; ++c) sum += w[c] == 0 ? 0 : w[c] * outer[node * side + c];
    return sum;
  }

  /// 2 to the power of the exponent, or of its negative.
  [[nodiscard]] RABBET_HOST_DEVICE double scale(bool inverted) const {
    const int32_t biased = smaller(larger(*exponent, 1), 2 * kBias - 1);
    const int64_t bits = int64_t{inverted ? 2 * kBias - biased : biased} << kFractionBits;
    return __builtin_bit_cast(double, bits);
  }
};

struct ClearExponent {
  int32_t* exponent;

  RABBET_HOST_DEVICE void operator()(int64_t /*item*/, int32_t /*part*/) const { *exponent = 0; }
};

struct FindExponent : Boundary {
  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t line) const {
    const auto bits = __builtin_bit_cast(int64_t, __builtin_fabs(weighed(node, line)));
    const auto own = static_cast<int32_t>(bits >> kFractionBits);
#ifdef __CUDA_ARCH__
    // A value from the cache may be too low, which only costs an atomic that changes nothing.
    const uint32_t lanes = __activemask();
    const int32_t most = __reduce_max_sync(lanes, own);
    if (most > *exponent && threadIdx.x % 32 == __ffs(lanes) - 1) atomicMax(exponent, most);
#else
    int32_t seen = __atomic_load_n(exponent, __ATOMIC_RELAXED);
    while (own > seen && !__atomic_compare_exchange_n(exponent, &seen, own, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
    }
#endif
  }
};

struct Enter : Boundary {
  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t line) const {
    inner[node * side + line] = static_cast<float>(weighed(node, line) * scale(true));
  }
};

struct Leave : Boundary {
  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t line) const {
    double sum = 0;
    for (int64_t i = node * side + line; i < (node + 1) * side; ++i) {
      sum += weights[i * side + line] * inner[i];
    }
    outer.set(node * side + line, sum * scale(false));
  }
};

struct ApplyInverse {
  const double* inverse;
  int64_t size;
  const float* b;
  float* x;

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t /*part*/) const {
    double sum = 0;
    // The inverse is symmetric, and by its columns a GPU's threads read side by side.
    for (int64_t j = 0; j < size; ++j) sum += inverse[j * size + i] * b[j];
    x[i] = static_cast<float>(sum);
  }
};

/// Returns 1 where two arrays of flags differ. One that is null has none set.
struct CompareFlags {
  const uint8_t* left;
  const uint8_t* right;

  RABBET_HOST_DEVICE double operator()(int64_t i, int32_t /*sum*/) const {
    return is_set(left, i) != is_set(right, i) ? 1 : 0;
  }
};

}  // namespace rabbet::detail
