// The products of a cycle on the CPU, each with the sum of vectors that follows it.
#include "cpu/convert.h"
#include "ops/sparse/cpu.h"
#include "ops/sparse/multigrid/cycle_passes.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

template <int64_t kSize>
using Constant = std::integral_constant<int64_t, kSize>;

/// Values are widened to float32 this many at a time.
constexpr int64_t kWindow = 2048;

/// Adds `count` blocks times their parts of x to `sums`.
template <class Rows, class Cols>
RABBET_HOST_DEVICE void add_blocks(Rows rows, Cols cols, const float* values,
                                   const int32_t* columns, int64_t count, const float* x,
                                   float* sums) {
  int64_t block = 0;
  if constexpr (std::is_same_v<Cols, Constant<1>>) {
    using Four = Vec<float, 4>;
    Four parts{};
    for (; block + 4 <= count; block += 4) {
      const int32_t* at = columns + block;
      parts += load<Four>(values + block) * Four{x[at[0]], x[at[1]], x[at[2]], x[at[3]]};
    }
    sums[0] += sum_lanes(parts);
  }
  for (; block < count; ++block) {
    const float* part = x + columns[block] * cols;
    for (int64_t r = 0; r < rows; ++r) {
      const float* line = values + (block * rows + r) * cols;
      float sum = line[0] * part[0];
      for (int64_t c = 1; c < cols; ++c) sum += line[c] * part[c];
      sums[r] += sum;
    }
  }
}

/// Where a row's sum is cut depends on the row alone, so the thread count changes no bit.
template <class Rows, class Cols>
void relax_rows(const Bsr matrix, const Relax relax, Rows rows, Cols cols, int64_t begin,
                int64_t end) {
  const int64_t size = rows * cols;
  const int64_t capacity = kWindow / size;
  float buffer[kWindow];
  const float* window = nullptr;
  int64_t window_begin = 0;
  int64_t window_end = 0;
  for (int64_t row = begin; row < end; ++row) {
    float sums[kMostFusedSide] = {};
    const int64_t last = matrix.offsets[row + 1];
    for (int64_t block = matrix.offsets[row]; block < last; block += capacity) {
      const int64_t count = smaller(last - block, capacity);
      if (block + count > window_end) {
        window_begin = block;
        window_end = smaller<int64_t>(block + capacity, matrix.offsets[end]);
        window = as_floats(
            static_cast<const char*>(matrix.values) + block * size * size_of(matrix.dtype),
            matrix.dtype, (window_end - block) * size, buffer);
      }
      add_blocks(rows, cols, window + (block - window_begin) * size, matrix.columns + block, count,
                 relax.y.vector, sums);
    }
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t i = row * rows + r;
      relax.out[i] = relax.x[i] + relax.b[i] + relax.y.factor * sums[r];
    }
  }
}

}  // namespace

void multiply_and_relax(const Bsr& matrix, const Relax& relax, const Queue& /*queue*/) {
  for_rows(matrix, 1, [&](int64_t begin, int64_t end) {
    const auto tried = [&](auto rows, auto cols) {
      return matrix.block_rows == rows && matrix.block_cols == cols &&
             (relax_rows(matrix, relax, rows, cols, begin, end), true);
    };
    // The loops unroll for scalars and for elasticity.
    if (tried(Constant<1>(), Constant<1>()) || tried(Constant<2>(), Constant<2>()) ||
        tried(Constant<3>(), Constant<3>()) || tried(Constant<3>(), Constant<6>()) ||
        tried(Constant<6>(), Constant<3>()) || tried(Constant<6>(), Constant<6>())) {
      return;
    }
    relax_rows(matrix, relax, matrix.block_rows, matrix.block_cols, begin, end);
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
