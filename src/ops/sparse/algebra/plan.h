// The scratch memory of a product, and how its work is cut up.
#pragma once

#include <cstdint>

#include "core/frame.h"
#include "ops/sparse/math.h"

namespace rabbet::detail {

/// A GPU's product walks a list of items, in which each row's blocks are followed by its end, and
/// cuts that list into equal tiles. No tile is then slow, however long or empty the rows are.
/// The cuts depend on the structure and the shapes alone, and so does the order of each sum.
struct BsrProductPlan {
  static constexpr int kStagedBytes = 43 * 1024;
  /// From this many columns of x, neighbouring threads take neighbouring columns.
  static constexpr int kWide = 12;
  static constexpr int kLongestStagedLine = 8;

  bool in_float64;  ///< The sums and the result of a float32 matrix are float64.
  bool staged;      ///< A tile's blocks pass through shared memory.
  int32_t tile_items;
  // Shared memory holds a tile's values, and then its columns and its products at these offsets.
  int32_t columns_at;
  int32_t products_at;
  int32_t shared_bytes;
  int64_t most_tiles;

  int32_t* first_rows;  ///< [most_tiles]: the row in which each tile starts.
  // A row that several tiles share has a fragment in each. These hold the fragments' sums, as
  // [most_tiles, block rows, width].
  void* heads;  ///< For the row that began before the tile and ends in it.
  void* tails;  ///< For the row that does not end in the tile.

  BsrProductPlan(Frame& frame, const Bsr& matrix, int64_t width, bool in_float64 = false)
      : in_float64(in_float64) {
    const int64_t sum_bytes = in_float64 ? 8 : larger<int64_t>(size_of(matrix.dtype), 4);
    const int64_t block_bytes = matrix.block_rows * matrix.block_cols * size_of(matrix.dtype);
    const int64_t line_sums_bytes = matrix.block_rows * sum_bytes;
    const int64_t fitting = kStagedBytes / (block_bytes + 4 + line_sums_bytes);
    staged = width < kWide && matrix.block_cols <= kLongestStagedLine && fitting >= 16;
    tile_items = static_cast<int32_t>(
        staged ? fitting : larger(512 / larger<int64_t>(matrix.block_cols, 2), 4));
    // An array's copy is as misaligned as the array, so it needs up to 16 bytes more.
    const auto room_for = [&](int64_t bytes) {
      return static_cast<int32_t>(staged ? round_up(tile_items * bytes, 16) + 16 : 0);
    };
    columns_at = room_for(block_bytes);
    products_at = columns_at + room_for(4);
    shared_bytes = products_at + room_for(line_sums_bytes);

    most_tiles = frame.caps().cuda ? ceil_div(matrix.grid_rows + matrix.room, tile_items) : 0;
    const DType sums = sum_bytes == 8 ? DType::kFloat64 : DType::kFloat32;
    // A single tile shares no row, so a small product needs no workspace at all.
    const int64_t sharing = most_tiles > 1 ? most_tiles : 0;
    heads = frame.take_rows(sums, sharing * matrix.block_rows, width, 1).data;
    tails = frame.take_rows(sums, sharing * matrix.block_rows, width, 1).data;
    first_rows = frame.take<int32_t>(sharing);
  }
};

}  // namespace rabbet::detail
