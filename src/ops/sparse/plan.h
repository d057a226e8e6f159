// The scratch memory of building a structure and of a product, and how their work is cut up.
#pragma once

#include <cstdint>

#include "core/frame.h"
#include "ops/sparse/math.h"

namespace rabbet::detail {

inline constexpr int kThreadSortKeys = 8;  ///< The longest row that one GPU thread sorts,
inline constexpr int kWarpSortKeys = 256;  ///< one warp,
inline constexpr int kTileKeys = 2048;     ///< and one block. Longer rows merge such tiles.

/// One tile of a row that is too long for a warp.
struct RowTile {
  int32_t row;
  int32_t index;
};

constexpr int64_t most_row_tiles(int64_t n) { return n / kWarpSortKeys + n / kTileKeys; }

/// Rounds of pairwise merging that turn this many sorted tiles into one run.
RABBET_HOST_DEVICE int merge_rounds(int64_t keys) {
  int rounds = 0;
  while (int64_t{kTileKeys} << rounds < keys) ++rounds;
  return rounds;
}

/// Shuffled keys reach their places in two rounds of listing: by region, and then by window, which
/// is small enough for shared memory. Each round makes at most this many lists out of one.
inline constexpr int kMostLists = 512;
inline constexpr int kWindowShift = 12;

/// What the GPU's kernels tell one another. All start at 0.
struct StructureCounters {
  int32_t row_tiles;
  int32_t most_merge_rounds;
  int32_t merges_taken;
  int32_t merges_done;
  int32_t outside_from_end;  ///< n less the first position past the grid.
  int32_t blocks_to_sort;    ///< In a transpose: all, or none if the structure is symmetric.
  int32_t shuffled_tiles;    ///< Of the count's thread blocks, those whose rows lie far apart.
  int32_t in_region[kMostLists];
};

struct StructureScratch {
  uint64_t* keys;        ///< [n], row after row.
  uint64_t* spare_keys;  ///< [n]
  int32_t* row_starts;   ///< [grid rows + 1]

  // Only on the GPU. The first three follow row_starts, and one memset clears them with it.
  StructureCounters* counters;
  uint32_t* heads;  ///< A bit for each key: it starts a block.
  int32_t* in_window;
  int32_t* heads_before;  ///< For each word of heads.
  RowTile* row_tiles;
  char* scan;
  int64_t cleared_words;
  int64_t head_words;
  int64_t scan_bytes;

  StructureScratch(Frame& frame, int64_t n, int64_t grid_rows) {
    const bool gpu = frame.caps().cuda;
    keys = frame.take<uint64_t>(n);
    spare_keys = frame.take<uint64_t>(n);
    head_words = gpu ? n / 32 + 1 : 0;
    const int64_t counter_words = gpu ? sizeof(StructureCounters) / sizeof(int32_t) : 0;
    const int64_t windows = gpu ? (n >> kWindowShift) + 1 : 0;
    cleared_words = grid_rows + 1 + counter_words + head_words + windows;
    row_starts = frame.take<int32_t>(cleared_words);
    counters = nullptr;
    heads = nullptr;
    in_window = nullptr;
    if (frame.runs()) {
      counters = reinterpret_cast<StructureCounters*>(row_starts + grid_rows + 1);
      heads = reinterpret_cast<uint32_t*>(row_starts + grid_rows + 1 + counter_words);
      in_window = reinterpret_cast<int32_t*>(heads + head_words);
    }
    heads_before = frame.take<int32_t>(head_words);
    row_tiles = frame.take<RowTile>(gpu ? most_row_tiles(n) : 0);
    // CUB's scan keeps 8 bytes for each tile of over a thousand items, and fails if given too few.
    // Asking it would touch the GPU, which a size query must not.
    scan_bytes = gpu ? larger(grid_rows, head_words) / 32 + 4096 : 0;
    scan = frame.take<char>(scan_bytes);
  }
};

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
  int32_t columns_at;  ///< Bytes into shared memory, after the values.
  int32_t products_at;
  int32_t shared_bytes;
  int64_t most_tiles;

  int32_t* first_rows;  ///< [most_tiles]: the row in which each tile starts.
  // The pieces of a row that several tiles share, each [most_tiles, block rows, width].
  void* heads;  ///< Of the row that began before the tile and ends in it.
  void* tails;  ///< Of the row that does not end in the tile.

  BsrProductPlan(Frame& frame, const Bsr& matrix, int64_t width, bool in_float64 = false)
      : in_float64(in_float64) {
    const int64_t sum_bytes = in_float64 ? 8 : larger<int64_t>(size_of(matrix.dtype), 4);
    const int64_t block_bytes = matrix.block_rows * matrix.block_cols * size_of(matrix.dtype);
    const int64_t line_sums_bytes = matrix.block_rows * sum_bytes;
    const int64_t fitting = kStagedBytes / (block_bytes + 4 + line_sums_bytes);
    staged = width < kWide && matrix.block_cols <= kLongestStagedLine && fitting >= 16;
    tile_items = static_cast<int32_t>(staged ? fitting : larger(512 / matrix.block_cols, 4));
    // A staged array keeps its address's place within 16 bytes.
    const auto room_for = [&](int64_t bytes) {
      return static_cast<int32_t>(staged ? round_up(tile_items * bytes, 16) + 16 : 0);
    };
    columns_at = room_for(block_bytes);
    products_at = columns_at + room_for(4);
    shared_bytes = products_at + room_for(line_sums_bytes);

    most_tiles = frame.caps().cuda ? ceil_div(matrix.grid_rows + matrix.room, tile_items) : 0;
    const DType sums = sum_bytes == 8 ? DType::kFloat64 : DType::kFloat32;
    // One tile shares no row, and so a small product need not wait for a workspace.
    const int64_t sharing = most_tiles > 1 ? most_tiles : 0;
    heads = frame.take_rows(sums, sharing * matrix.block_rows, width, 1).data;
    tails = frame.take_rows(sums, sharing * matrix.block_rows, width, 1).data;
    first_rows = frame.take<int32_t>(sharing);
  }
};

}  // namespace rabbet::detail
