// A @ x, and its gradient for A's values, on the CPU.
#include "cpu/simd.h"
#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/cpu.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

/// Multiplies a row of 1 x 1 blocks. Terms are added in pairs first, so that fewer additions depend
/// on each other.
template <class S, class T>
S multiply_scalars(const Bsr& matrix, const T* x, int64_t row) {
  const T* values = static_cast<const T*>(matrix.values);
  const auto term = [&](int64_t i) {
    return static_cast<S>(values[i]) * static_cast<S>(x[matrix.columns[i]]);
  };
  const int64_t end = matrix.offsets[row + 1];
  int64_t i = matrix.offsets[row];
  S sum = 0;
  for (; i + 4 <= end; i += 4) sum += (term(i) + term(i + 1)) + (term(i + 2) + term(i + 3));
  if (i + 2 <= end) sum += term(i) + term(i + 1);
  return (end - i) % 2 == 0 ? sum : sum + term(end - 1);
}

template <class S, class T, class Side>
void multiply_vector(const Bsr& matrix, Side rows, Side cols, const T* x, ProductResult<T, S>* out,
                     int64_t row) {
  if constexpr (std::is_same_v<Side, std::integral_constant<int64_t, 1>>) {
    out[row] = static_cast<ProductResult<T, S>>(multiply_scalars<S>(matrix, x, row));
    return;
  }
  for (int64_t base = 0; base < rows; base += kSpan) {
    const int64_t count = smaller(rows - base, kSpan);
    S sums[kSpan];
    for (int64_t r = 0; r < count; ++r) sums[r] = 0;
    for (int64_t block = matrix.offsets[row]; block < matrix.offsets[row + 1]; ++block) {
      const T* values = static_cast<const T*>(matrix.values) + (block * rows + base) * cols;
      const T* part = x + int64_t{matrix.columns[block]} * cols;
      for (int64_t r = 0; r < count; ++r) {
        S sum = 0;
        for (int64_t c = 0; c < cols; ++c) {
          sum += static_cast<S>(values[r * cols + c]) * static_cast<S>(part[c]);
        }
        sums[r] += sum;
      }
    }
    for (int64_t r = 0; r < count; ++r) {
      out[row * rows + base + r] = static_cast<ProductResult<T, S>>(sums[r]);
    }
  }
}

/// Multiplies a row by several columns of x, and is vectorised along those.
template <class T>
void multiply_matrix(const Bsr& matrix, const T* x, T* out, int64_t width, int64_t row) {
  const int64_t rows = matrix.block_rows;
  const int64_t cols = matrix.block_cols;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t base = 0; base < width; base += kSpan) {
      const int64_t count = smaller(width - base, kSpan);
      Sum<T> sums[kSpan];
      for (int64_t j = 0; j < count; ++j) sums[j] = 0;
      for (int64_t block = matrix.offsets[row]; block < matrix.offsets[row + 1]; ++block) {
        const T* values = static_cast<const T*>(matrix.values) + (block * rows + r) * cols;
        for (int64_t c = 0; c < cols; ++c) {
          const auto value = static_cast<Sum<T>>(values[c]);
          const T* part = x + (matrix.columns[block] * cols + c) * width + base;
          for (int64_t j = 0; j < count; ++j) sums[j] += value * static_cast<Sum<T>>(part[j]);
        }
      }
      T* to = out + (row * rows + r) * width + base;
      for (int64_t j = 0; j < count; ++j) to[j] = static_cast<T>(sums[j]);
    }
  }
}

template <class T>
RABBET_HOST_DEVICE Sum<T> dot(const T* a, const T* b, int64_t length) {
  Sum<T> sum = 0;
  int64_t i = 0;
  if constexpr (std::is_floating_point_v<T>) {
    if (length >= kLanes<T>) {
      Vec<T> sums{};
      for (; i + kLanes<T> <= length; i += kLanes<T>) {
        sums = multiply_add(load<Vec<T>>(a + i), load<Vec<T>>(b + i), sums);
      }
      sum = sum_lanes(sums);
    }
  }
  for (; i < length; ++i) sum += static_cast<Sum<T>>(a[i]) * static_cast<Sum<T>>(b[i]);
  return sum;
}

}  // namespace

void multiply(const BsrProductProblem& problem, const Queue& /*queue*/) {
  if (problem.stopped != nullptr && *problem.stopped != 0) return;
  const Bsr& matrix = problem.matrix;
  for_rows(matrix, problem.width, [&](int64_t begin, int64_t end) {
    const auto multiply_vectors = [&]<class T, class S>(const T* x, S) {
      auto* out = static_cast<ProductResult<T, S>*>(problem.out);
      with_block_shape<T>(matrix.block_rows, matrix.block_cols, [&](auto rows, auto cols) {
        for (int64_t row = begin; row < end; ++row) {
          multiply_vector<S>(matrix, rows, cols, x, out, row);
        }
      });
    };
    if (problem.plan.in_float64 && matrix.dtype == DType::kFloat32) {
      return multiply_vectors(static_cast<const float*>(problem.x), double{});
    }
    visit(ValueTypes{}, matrix.dtype, [&]<class T>(T) {
      const T* x = static_cast<const T*>(problem.x);
      if (problem.width == 1) return multiply_vectors(x, Sum<T>{});
      for (int64_t row = begin; row < end; ++row) {
        multiply_matrix(matrix, x, static_cast<T*>(problem.out), problem.width, row);
      }
    });
  });
}

void outer_blocks(const OuterProblem& problem, const Queue& /*queue*/) {
  const Bsr& matrix = problem.matrix;
  const int64_t rows = matrix.block_rows;
  const int64_t cols = matrix.block_cols;
  const int64_t width = problem.width;
  const int64_t grain = ceil_div(ceil_div(kGrainElements, rows * cols), width + 1);
  parallel_for(problem.out_room, grain, [&](int64_t begin, int64_t end) {
    visit(FloatTypes{}, matrix.dtype, [&]<class T>(T) {
      const int64_t stored = smaller(larger<int64_t>(matrix.offsets[matrix.grid_rows], begin), end);
      T* out = static_cast<T*>(problem.out) + begin * rows * cols;
      for (int64_t block = begin; block < stored; ++block) {
        const T* left = static_cast<const T*>(problem.left) + problem.rows[block] * rows * width;
        const T* right =
            static_cast<const T*>(problem.right) + matrix.columns[block] * cols * width;
        for (int64_t r = 0; r < rows; ++r) {
          for (int64_t c = 0; c < cols; ++c) {
            const Sum<T> sum = dot(left + r * width, right + c * width, width);
            *out++ = static_cast<T>(problem.negates ? -sum : sum);
          }
        }
      }
      std::memset(static_cast<void*>(out), 0, (end - stored) * rows * cols * sizeof(T));
    });
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
