// The strided copy on the GPU. A block of threads moves one tile of the plan's units. When the copy
// transposes, the tile passes through shared memory, so that neighbouring threads both read and
// write neighbouring addresses.
#include <bit>

#include "core/copy.h"
#include "core/dtypes.h"
#include "core/layout.h"
#include "cuda/overlap.cuh"
#include "cuda/pieces.cuh"
#include "cuda/scalar.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 256;

template <class Unit>
constexpr int kTileUnits = sizeof(Unit) <= 4 ? 2048 : 1024;

/// How each matrix of the plan is cut into tiles, whose sides are powers of two.
struct Tiling {
  int log_rows;
  int log_columns;
  int64_t across;      ///< The tiles along a row of the matrix.
  int64_t per_matrix;  ///< The tiles in the whole matrix.
};

template <class Unit>
__global__ void __launch_bounds__(kThreads, 2)
    copy_kernel(const __grid_constant__ CopyPlan plan, Tiling tiling) {
  constexpr int kEach = kTileUnits<Unit> / kThreads;
  // A unit of padding after every 64 spreads a column of the tile over shared memory's banks.
  __shared__ Unit turned[kTileUnits<Unit> + kTileUnits<Unit> / 64];
  const auto slot = [](int index) { return index + index / 64; };
  const int column_mask = (1 << tiling.log_columns) - 1;
  const int row_mask = (1 << tiling.log_rows) - 1;
  follow_previous_kernel();

  for (int64_t tile = blockIdx.x; tile < plan.batch_size * tiling.per_matrix; tile += gridDim.x) {
    const auto [index, within] = divide(tile, tiling.per_matrix);
    const auto [down, across] = divide(within, tiling.across);
    const CopyPlan::Offsets matrix = plan.matrix(index);
    const int64_t row = down << tiling.log_rows;
    const int64_t column = across << tiling.log_columns;
    const int rows = smaller<int64_t>(plan.rows.size - row, row_mask + 1);
    const int columns = smaller<int64_t>(plan.columns.size - column, column_mask + 1);
    const char* from =
        plan.from + matrix.from + row * plan.rows.from_stride + column * plan.columns.from_stride;
    char* to = plan.to + matrix.to + row * plan.rows.to_stride + column * plan.columns.to_stride;

    // A thread issues all its loads before its first store, so that their latencies overlap.
    Unit units[kEach] = {};
#pragma unroll
    for (int e = 0; e < kEach; ++e) {
      const int i = e * kThreads + threadIdx.x;
      const int r = plan.transposes ? i & row_mask : i >> tiling.log_columns;
      const int c = plan.transposes ? i >> tiling.log_rows : i & column_mask;
      if (r >= rows || c >= columns) continue;
      units[e] = *reinterpret_cast<const Unit*>(from + r * plan.rows.from_stride +
                                                c * plan.columns.from_stride);
    }
    if (plan.transposes) {
      __syncthreads();
#pragma unroll
      for (int e = 0; e < kEach; ++e) {
        const int i = e * kThreads + threadIdx.x;
        turned[slot((i & row_mask) << tiling.log_columns | i >> tiling.log_rows)] = units[e];
      }
      __syncthreads();
#pragma unroll
      for (int e = 0; e < kEach; ++e) units[e] = turned[slot(e * kThreads + threadIdx.x)];
    }
#pragma unroll
    for (int e = 0; e < kEach; ++e) {
      const int r = (e * kThreads + threadIdx.x) >> tiling.log_columns;
      const int c = (e * kThreads + threadIdx.x) & column_mask;
      if (r >= rows || c >= columns) continue;
      *reinterpret_cast<Unit*>(to + r * plan.rows.to_stride + c * plan.columns.to_stride) =
          units[e];
    }
  }
}

/// Copies dense rows that start at any address to rows that start at multiples of 16 bytes, which
/// is how the matrix products stage their operands. Each thread moves 16 bytes. `end` is the
/// address just past the source's last byte, and nothing from there on is read.
__global__ void __launch_bounds__(kThreads)
    align_rows_kernel(const __grid_constant__ CopyPlan plan, int64_t row_bytes, const char* end) {
  const auto [row, piece] = divide(global_thread(), ceil_div(row_bytes, 16));
  follow_previous_kernel();
  if (row >= plan.rows.size) return;
  const char* from = plan.from + row * plan.rows.from_stride + 16 * piece;
  char* to = plan.to + row * plan.rows.to_stride + 16 * piece;
  const int left = smaller<int64_t>(row_bytes - 16 * piece, 16);
  const uint4 bytes = from + left + kSkewedOverrun <= end ? load_skewed(from, skew_of(from), left)
                                                          : load_exactly(from, left);
  if (left == 16 || plan.may_pad) {
    *reinterpret_cast<uint4*>(to) = bytes;
    return;
  }
  // The end of a row goes out as at most four stores, of 8, 4, 2 and 1 bytes, since each store is a
  // separate request to the L2 cache.
  if ((left & 8) != 0) *reinterpret_cast<uint2*>(to) = {bytes.x, bytes.y};
  const uint2 eight = (left & 8) != 0 ? uint2{bytes.z, bytes.w} : uint2{bytes.x, bytes.y};
  if ((left & 4) != 0) *reinterpret_cast<uint32_t*>(to + (left & 8)) = eight.x;
  const uint32_t four = (left & 4) != 0 ? eight.y : eight.x;
  if ((left & 2) != 0) *reinterpret_cast<uint16_t*>(to + (left & 12)) = four;
  if ((left & 1) != 0) to[left - 1] = four >> 8 * (left & 2);
}

/// Whether align_rows_kernel can do this copy.
bool only_aligns_rows(const CopyPlan& plan) {
  return plan.batch_size == 1 && plan.columns.from_stride == plan.unit_bytes &&
         plan.columns.to_stride == plan.unit_bytes && is_aligned(plan.to, 16) &&
         plan.rows.to_stride % 16 == 0;
}

int ceil_log2(int64_t value) { return std::bit_width(static_cast<uint64_t>(value - 1)); }

template <class Unit>
void launch_copy(const CopyPlan& plan, const Queue& queue) {
  const int log_units = ceil_log2(kTileUnits<Unit>);
  const int wanted_log_rows =
      plan.transposes ? smaller(ceil_log2(plan.rows.size), log_units / 2) : 0;
  Tiling tiling;
  tiling.log_columns = smaller(ceil_log2(plan.columns.size), log_units - wanted_log_rows);
  tiling.log_rows = log_units - tiling.log_columns;
  tiling.across = ceil_div(plan.columns.size, 1 << tiling.log_columns);
  tiling.per_matrix = tiling.across * ceil_div(plan.rows.size, 1 << tiling.log_rows);
  const int64_t blocks = smaller(plan.batch_size * tiling.per_matrix, INT32_MAX);
  launch(copy_kernel<Unit>, starting_early({blocks, kThreads}, queue), queue.stream, plan, tiling);
}

}  // namespace

void copy_tiles(const CopyPlan& plan, const Queue& queue) {
  if (plan.unit_bytes == 16) return launch_copy<uint4>(plan, queue);
  if (only_aligns_rows(plan)) {
    const int64_t row_bytes = plan.columns.size * plan.unit_bytes;
    const int64_t blocks = ceil_div(plan.rows.size * ceil_div(row_bytes, 16), kThreads);
    const char* end =
        plan.from + larger((plan.rows.size - 1) * plan.rows.from_stride, 0) + row_bytes;
    return launch(align_rows_kernel, starting_early({blocks, kThreads}, queue), queue.stream, plan,
                  row_bytes, end);
  }
  visit_size(plan.unit_bytes, [&]<class Unit>(Unit) { launch_copy<Unit>(plan, queue); });
}

}  // namespace rabbet::detail::gpu
