// The scratch memory of building a structure, and how that work is cut up.
#pragma once

#include <cstdint>

#include "core/frame.h"
#include "ops/sparse/assembly/math.h"

namespace rabbet::detail {

// The longest rows that one GPU thread, one warp and one thread block sort. A longer row is sorted
// as tiles of kTileKeys, which are then merged.
inline constexpr int kThreadSortKeys = 8;
inline constexpr int kWarpSortKeys = 256;
inline constexpr int kTileKeys = 2048;

/// One tile of a row that is too long for a warp.
struct RowTile {
  int32_t row;
  int32_t index;
};

constexpr int64_t most_row_tiles(int64_t n) { return n / kWarpSortKeys + n / kTileKeys; }

/// How many rounds of merging in pairs turn the sorted tiles of a row of `keys` into one run.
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
  int32_t outside_from_end;  ///< n minus the position of the first triplet that is past the grid.
  int32_t blocks_to_sort;    ///< In a transpose: all, or none if the structure is symmetric.
  int32_t shuffled_tiles;    ///< How many thread blocks of the count saw rows that lie far apart.
  int32_t in_region[kMostLists];  ///< The length of each region's list.
};

struct StructureScratch {
  uint64_t* keys;        ///< [n], row after row.
  uint64_t* spare_keys;  ///< [n]
  int32_t* row_starts;   ///< [grid rows + 1]

  // Only on the GPU. The first three follow row_starts, and one memset clears them with it.
  StructureCounters* counters;
  uint32_t* heads;        ///< A bit for each sorted key, set if it is the first of its block.
  int32_t* in_window;     ///< The length of each window's list.
  int32_t* heads_before;  ///< For each word of heads, the bits set in the words before it.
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

}  // namespace rabbet::detail
