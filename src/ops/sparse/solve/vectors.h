// Sums and dot products of vectors, for the methods whose scalars are on the host.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

struct Term {
  double factor;
  Reals vector;
};

/// `out` may be one of the terms.
struct Combine {
  static constexpr int kMostTerms = 8;

  Reals out;
  const uint8_t* fixed;
  int32_t count;
  Term terms[kMostTerms];

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t /*part*/) const {
    double sum = 0;
    for (int32_t t = 0; t < count; ++t) sum += terms[t].factor * terms[t].vector[i];
    out.set(i, is_set(fixed, i) ? 0 : sum);
  }
};

struct Dots {
  const uint8_t* fixed;
  Reals right;
  Reals lefts[kMostTotals];

  RABBET_HOST_DEVICE double operator()(int64_t i, int32_t sum) const {
    return is_set(fixed, i) ? 0 : lefts[sum][i] * right[i];
  }
};

/// Numbers between -1 and 1 that look random, and are the same on every run.
struct Noise {
  Reals out;

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t /*part*/) const {
    out.set(i, shuffled(i) * 0x1p-30 - 1);
  }
};

/// Vectors of one size, worked on in float64. The fixed unknowns are written as 0, and never count.
struct VectorSpace {
  Queue queue;
  int64_t size = 0;
  const uint8_t* fixed = nullptr;
  double* scratch = nullptr;  ///< For totals().

  /// out = the sum of the terms, of which only the first few may be `out` itself.
  void combine(Reals out, std::span<const Term> terms) const;
  void combine(Reals out, std::initializer_list<Term> terms) const {
    combine(out, {terms.begin(), terms.size()});
  }

  /// The dot product of each of `lefts` with `right`. Waits for the device.
  [[nodiscard]] std::vector<double> dots(std::span<const Reals> lefts, Reals right) const;
  [[nodiscard]] std::vector<double> dots(std::initializer_list<Reals> lefts, Reals right) const {
    return dots({lefts.begin(), lefts.size()}, right);
  }
  [[nodiscard]] double dot(Reals left, Reals right) const { return dots({left}, right)[0]; }

  void fill_with_noise(Reals out) const { for_each(queue, size, 1, Noise{out}); }
};

}  // namespace rabbet::detail
