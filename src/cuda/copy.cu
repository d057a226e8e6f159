// The strided copy on the GPU. A block of threads moves one tile of the plan's units. When the copy
// transposes, the tile passes through shared memory, so that neighbouring threads both read and
// write neighbouring addresses. Two more kernels take the layouts that such tiles suit badly.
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

template <class Unit, int kSide>
__device__ __forceinline__ void transpose_square(const CopyPlan& plan, const char* from, char* to) {
  // As words, the loads start together. The compiler would take narrower units apart one by one.
  using Line = Pack<uint32_t, kSide * sizeof(Unit) / 4>;
  Line columns[kSide];
#pragma unroll
  for (int c = 0; c < kSide; ++c) {
    columns[c] = *reinterpret_cast<const Line*>(from + c * plan.columns.from_stride);
  }
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
    Pack<Unit, kSide> row;
#pragma unroll
    for (int c = 0; c < kSide; ++c)
      row.values[c] = bit_cast<Pack<Unit, kSide>>(columns[c]).values[r];
    *reinterpret_cast<Line*>(to + r * plan.rows.to_stride) = bit_cast<Line>(row);
  }
}

/// How the threads of squares_kernel lie over each matrix. A warp has a patch of squares, whose
/// sides are powers of two, and the patches follow each other down the rows first.
struct Patches {
  int log_rows;
  int log_columns;
  int64_t down;
  int64_t across;
};

/// Each thread moves one square of kSide x kSide units. With kSide above 1 it transposes that in
/// its registers, between wide loads and wide stores. With 1, the threads spread evenly over a
/// batch of matrices that are too small to fill a tile.
template <class Unit, int kSide>
__global__ void __launch_bounds__(kThreads)
    squares_kernel(const __grid_constant__ CopyPlan plan, Patches patches) {
  const int64_t thread = global_thread();
  const auto [rest, down] =
      divide(thread >> (patches.log_rows + patches.log_columns), patches.down);
  auto [index, across] = divide(rest, patches.across);
  const auto low_bits = [](int64_t value, int count) { return value & ((1 << count) - 1); };
  const int64_t row = kSide * (down << patches.log_rows | low_bits(thread, patches.log_rows));
  const int64_t column = kSide * (across << patches.log_columns |
                                  low_bits(thread >> patches.log_rows, patches.log_columns));
  follow_previous_kernel();
  if (index >= plan.batch_size || row >= plan.rows.size || column >= plan.columns.size) return;

  const char* from = plan.from + row * plan.rows.from_stride + column * plan.columns.from_stride;
  char* to = plan.to + row * plan.rows.to_stride + column * plan.columns.to_stride;
  for (int axis = 0; axis < plan.batch_axes; ++axis) {
    const auto [outer, place] = divide(index, plan.batch[axis].size);
    from += place * plan.batch[axis].from_stride;
    to += place * plan.batch[axis].to_stride;
    index = outer;
  }

  const int rows = smaller<int64_t>(plan.rows.size - row, kSide);
  const int columns = smaller<int64_t>(plan.columns.size - column, kSide);
  if constexpr (kSide > 1) {
    if (rows == kSide && columns == kSide) return transpose_square<Unit, kSide>(plan, from, to);
  }
#pragma unroll 1
  for (int i = 0; i < rows * columns; ++i) {
    const int r = i / columns;
    const int c = i % columns;
    *reinterpret_cast<Unit*>(to + r * plan.rows.to_stride + c * plan.columns.to_stride) =
        *reinterpret_cast<const Unit*>(from + r * plan.rows.from_stride +
                                       c * plan.columns.from_stride);
  }
}

template <class Unit, int kSide>
void launch_squares(const CopyPlan& plan, const Queue& queue) {
  const int64_t rows = ceil_div(plan.rows.size, kSide);
  const int64_t columns = ceil_div(plan.columns.size, kSide);
  // Four wide loads of 8 bytes fill a sector.
  Patches patches{smaller(ceil_log2(rows), 2), smaller(ceil_log2(columns), 3)};
  patches.down = ceil_div(rows, 1 << patches.log_rows);
  patches.across = ceil_div(columns, 1 << patches.log_columns);
  const int64_t threads = plan.batch_size * patches.down * patches.across
                          << (patches.log_rows + patches.log_columns);
  launch(squares_kernel<Unit, kSide>,
         starting_early({ceil_div(threads, kThreads), kThreads}, queue), queue.stream, plan,
         patches);
}

/// Whether the copy transposes matrices that are dense on both sides, and aligned for squares.
bool suits_squares(const CopyPlan& plan, int side) {
  uint64_t address_bits = reinterpret_cast<uintptr_t>(plan.from) |
                          reinterpret_cast<uintptr_t>(plan.to) | plan.columns.from_stride |
                          plan.rows.to_stride;
  for (int axis = 0; axis < plan.batch_axes; ++axis) {
    address_bits |= plan.batch[axis].from_stride | plan.batch[axis].to_stride;
  }
  return plan.rows.from_stride == plan.unit_bytes && plan.columns.to_stride == plan.unit_bytes &&
         smaller(plan.rows.size, plan.columns.size) >= side &&
         address_bits % (side * plan.unit_bytes) == 0;
}

template <class Unit>
void launch_copy(const CopyPlan& plan, const Queue& queue) {
  if constexpr (sizeof(Unit) <= 4) {
    constexpr int kSide = sizeof(Unit) == 1 ? 8 : 4;
    if (suits_squares(plan, kSide)) return launch_squares<Unit, kSide>(plan, queue);
  }
  if (plan.batch_size > 1 && plan.rows.size * plan.columns.size <= kTileUnits<Unit> / 4) {
    return launch_squares<Unit, 1>(plan, queue);
  }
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
