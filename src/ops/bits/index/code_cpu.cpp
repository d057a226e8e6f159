// Coding vectors on the CPU. A thread takes a few rows through all three steps, so that each part
// of the rotation that it loads serves all of them.
#include "cpu/simd.h"
#include "ops/bits/index/math.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

using Floats = Vec<float>;

constexpr int kRows = 6;
constexpr int kVectors = 2;

struct OneThread {
  template <class Function>
  static void visit_float(DType dtype, const Function& function) {
    detail::visit_float(dtype, function);
  }

  template <class Function>
  static void each(int count, const Function& function) {
    for (int i = 0; i < count; ++i) function(i);
  }

  template <class Function>
  static double sum(int count, const Function& function) {
    double parts[kSumParts] = {};
    int first = 0;
    for (; first + kSumParts <= count; first += kSumParts) {
      for (int i = 0; i < kSumParts; ++i) parts[i] += function(first + i);
    }
    for (int i = 0; first + i < count; ++i) parts[i] += function(first + i);
    for (int step = 1; step < kSumParts; step *= 2) {
      for (int i = 0; i < kSumParts; i += 2 * step) parts[i] += parts[i + step];
    }
    return parts[0];
  }
};

/// The products are rounded before they are added, since not every processor can fuse the two.
template <int kCount>
void rotate(const CodeProblem& problem, int64_t first_row) {
  const int64_t bits = problem.bits();
  const int64_t width = problem.width;
  for (int64_t column = 0; column < bits; column += int64_t{kVectors} * kLanes<float>) {
    const int64_t start = column / width * width;
    const float* matrix = problem.rotation + start * width + (column - start);
    const float* residuals = problem.residuals + first_row * bits + start;
    Floats sums[kCount * kVectors] = {};
    for (int64_t t = 0; t < width; ++t) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < int64_t{kCount} * kVectors; ++i) {
        sums[i] += residuals[i / kVectors * bits + t] *
                   load<Floats>(matrix + t * width + i % kVectors * kLanes<float>);
      }
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < int64_t{kCount} * kVectors; ++i) {
      store(problem.rotated + (first_row + i / kVectors) * bits + column +
                i % kVectors * kLanes<float>,
            sums[i]);
    }
  }
}

}  // namespace

void code_vectors(const CodeProblem& problem, const Queue& /*queue*/) {
  const int64_t grain = ceil_div(1 << 20, int64_t{problem.bits()} * problem.width);
  parallel_for(problem.vectors.count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kRows) {
      const int64_t last = smaller(first + kRows, end);
      for (int64_t row = first; row < last; ++row) center(OneThread{}, problem, row);
      if (last - first == kRows) {
        rotate<kRows>(problem, first);
      } else {
        for (int64_t row = first; row < last; ++row) rotate<1>(problem, row);
      }
      for (int64_t row = first; row < last; ++row) code_rotated(OneThread{}, problem, row);
    }
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
