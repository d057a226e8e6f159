// Coding one vector for an index, before and after its rotation.
//
// A Team shares out the elements. `each(count, f)` calls f(i), and `sum(count, f)` adds up f(i) in
// 32 interleaved parts, which it then adds in pairs. The terms are products of floats, which are
// exact in double, so every back end rounds alike.
#pragma once

#include "core/backend.h"
#include "core/dtypes.h"
#include "core/layout.h"
#include "ops/bits/index/index.h"
#include "ops/bits/search/scores.h"

namespace rabbet::detail {

inline constexpr int kSumParts = 32;

struct CodeProblem {
  Rows vectors;
  const float* mean;
  const float* rotation;
  int blocks;
  int width;  ///< Of a block.
  IndexMetric metric;
  bool are_queries;
  uint8_t* codes;
  float* terms;
  Rows kept;         ///< With null data if there are none.
  float* residuals;  ///< [row][bit]
  float* rotated;    ///< [row][bit]

  [[nodiscard]] RABBET_HOST_DEVICE int bits() const { return blocks * width; }
  [[nodiscard]] RABBET_HOST_DEVICE int code_bytes() const {
    return bits() / 8 * (are_queries ? Estimate::kPlanes : 1);
  }
  [[nodiscard]] RABBET_HOST_DEVICE int term_count() const {
    return static_cast<int>((are_queries ? sizeof(Estimate) : sizeof(RowFactors)) / sizeof(float));
  }
};

RABBET_DECLARE_KERNELS(void code_vectors(const CodeProblem& problem, const Queue& queue);)

RABBET_HOST_DEVICE double product(float a, float b) { return static_cast<double>(a) * b; }

/// Writes a vector's residual, its kept copy, and those of its terms that need no rotation. The
/// first term is left as what code_rotated must multiply by.
template <class Team>
RABBET_HOST_DEVICE void center(const Team& team, const CodeProblem& problem, int64_t row) {
  // The product of two vectors this long, and a few times that, is still a finite float32.
  constexpr double kMostSquaredLength = 0x1p112;
  const auto size = static_cast<int>(problem.vectors.length);
  const float* mean = problem.mean;
  float* x = problem.rotated + row * problem.bits();
  team.visit_float(problem.vectors.dtype, [&]<class T>(T) {
    team.each(size, [&](int i) { x[i] = static_cast<float>(problem.vectors.row<T>(row)[i]); });
  });
  const double squared = team.sum(size, [&](int i) { return product(x[i], x[i]); });
  bool usable = squared < kMostSquaredLength;
  if (problem.metric == IndexMetric::kCosine) {
    const double scale = squared > 0 ? 1 / __builtin_sqrt(squared) : 0;
    team.each(size, [&](int i) { x[i] = static_cast<float>(x[i] * scale); });
    usable = squared < __builtin_huge_val();
  }
  if (problem.kept.data != nullptr) {
    team.visit_float(problem.kept.dtype, [&]<class T>(T) {
      T* kept = problem.kept.row<T>(row);
      team.each(size, [&](int i) { kept[i] = static_cast<T>(x[i]); });
      usable &= team.sum(size, [&](int i) { return product(static_cast<float>(kept[i]), 0); }) == 0;
    });
  }

  const double mean_squared = team.sum(size, [&](int i) { return product(mean[i], mean[i]); });
  const double with_mean = team.sum(size, [&](int i) { return product(x[i], mean[i]); });
  const double mean_length = __builtin_sqrt(mean_squared);
  const auto over = [](double a, double b) { return b > 0 ? a / b : 0; };
  // A query by dot product may have any length, so it gives up only its part along the mean.
  const bool projects = problem.are_queries && problem.metric == IndexMetric::kDot;
  const double share = projects ? over(with_mean, mean_squared) : 1;
  team.each(size, [&](int i) { x[i] -= static_cast<float>(share * mean[i]); });
  // Dealing the elements out in turn gives each block an even part of the variance.
  float* residual = problem.residuals + row * problem.bits();
  team.each(problem.bits(), [&](int i) {
    residual[i % problem.blocks * problem.width + i / problem.blocks] = i < size ? x[i] : 0;
  });

  const bool l2 = problem.metric == IndexMetric::kL2;
  const double own = team.sum(size, [&](int i) { return product(x[i], l2 ? x[i] : mean[i]); });
  float* terms = problem.terms + row * problem.term_count();
  team.each(1, [&](int) {
    terms[0] = !usable ? __builtin_nanf("") : problem.are_queries && l2 ? 2 : 1;
    if (problem.are_queries) {
      terms[1] = static_cast<float>(l2 ? 1 : -share * mean_length);
      terms[2] = static_cast<float>(l2 ? own : -with_mean);
    } else {
      terms[1] = static_cast<float>(l2 ? own : over(own, mean_length));
    }
  });
}

/// Writes a vector's code from its rotated residual z, and finishes its terms. With c the signs or
/// the levels, z is taken to be c |z|^2 / (z . c), which has the right product with z itself.
template <class Team>
RABBET_HOST_DEVICE void code_rotated(const Team& team, const CodeProblem& problem, int64_t row) {
  // The spacing of nine levels that loses least of a normal variable, in standard deviations.
  constexpr double kLevelSpacing = 0.54;
  constexpr int kMiddle = Estimate::kTopLevel / 2;
  const int bits = problem.bits();
  const float* z = problem.rotated + row * bits;
  const double squared = team.sum(bits, [&](int i) { return product(z[i], z[i]); });
  const double per_unit = squared > 0 ? 1 / (kLevelSpacing * __builtin_sqrt(squared / bits)) : 0;
  const auto level = [&](int i) -> float {
    if (!problem.are_queries) return z[i] > 0 ? 1 : -1;
    const float nearest = __builtin_rintf(static_cast<float>(z[i] * per_unit));
    return nearest > -kMiddle ? smaller(nearest, kMiddle) : -kMiddle;  // NaN gets a level too.
  };
  const double agreement = team.sum(bits, [&](int i) { return product(z[i], level(i)); });
  const double offset =
      problem.are_queries ? team.sum(bits, [&](int i) -> double { return level(i); }) : 0;

  uint8_t* code = problem.codes + row * problem.code_bytes();
  team.each(problem.code_bytes(), [&](int byte) {
    const int plane = byte / (bits / 8);
    const int first = byte % (bits / 8) * 8;
    unsigned packed = 0;
    for (int i = first; i < first + 8; ++i) {
      const int value = static_cast<int>(level(i)) + kMiddle;
      const int digit =
          plane < Estimate::kDigitPlanes ? value % Estimate::kBase : value / Estimate::kBase;
      const bool is_set = problem.are_queries ? digit > plane % Estimate::kDigitPlanes : z[i] > 0;
      packed = 2 * packed + (is_set ? 1 : 0);
    }
    code[byte] = static_cast<uint8_t>(packed);
  });
  float* terms = problem.terms + row * problem.term_count();
  team.each(1, [&](int) {
    terms[0] *= agreement > 0 ? static_cast<float>(squared / agreement) : 0;
    if (problem.are_queries) terms[3] = static_cast<float>(offset);
  });
}

}  // namespace rabbet::detail
