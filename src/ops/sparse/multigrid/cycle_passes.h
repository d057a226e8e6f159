// The loop bodies of a cycle.
#pragma once

#include <cstdint>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

/// A vector times a factor. A null vector counts as 0.
struct Multiple {
  float factor = 0;
  const float* vector = nullptr;

  RABBET_HOST_DEVICE float operator[](int64_t i) const {
    return vector == nullptr ? 0 : factor * vector[i];
  }
};

/// out = x + b + y. For the kernels below, y is its factor times the product of the matrix with its
/// vector, which must not be `out`.
struct Relax {
  float* out;
  Multiple y;
  Multiple x = {};
  Multiple b = {};

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t /*part*/) const {
    out[i] = x[i] + b[i] + y[i];
  }
};

/// The most lines and columns in a block that multiply_and_relax takes.
inline constexpr int64_t kMostFusedSide = 8;

RABBET_DECLARE_KERNELS(
    /// The matrix is float16 or float32. A GPU gives each line one team, so no row may be very
    /// long.
    void multiply_and_relax(const Bsr& matrix, const Relax& relax, const Queue& queue);)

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
  Multiple x;

  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t line) const {
    double sum = 0;
    for (int64_t i = node * side + line; i < (node + 1) * side; ++i) {
      sum += weights[i * side + line] * x[i];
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
