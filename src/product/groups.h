// The tile scheduler of a grouped product: the rows of a are sorted into groups, and each group has
// its own b. Where the groups end is known only on the device, so the tiles are counted there.
#pragma once

#include <cstdint>
#include <variant>

#include "core/layout.h"
#include "product/scheduler.h"

namespace rabbet::detail {

/// The tiles of group 0, band by band, then those of group 1, and so on. An empty group has none.
/// No tile covers the rows after the last group, which each back end sets to zero.
struct GroupTiles {
  static constexpr bool kGrouped = true;

  Strided offsets;  ///< int32 or int64: where each group's rows end, as the caller gave it.
  int groups;
  int64_t b_rows_apart;  ///< From the first row of one group's b to that of the next.
  /// Scratch of table_size(groups), which a back end fills before it asks for a tile.
  int32_t* table;

  RABBET_HOST_DEVICE static constexpr int table_size(int groups) { return 2 * (groups + 1); }

  /// The most rows of tiles that any offsets can give.
  RABBET_HOST_DEVICE static int64_t most_tile_rows(int64_t m, int groups, int tile_rows) {
    return (m + smaller(m, groups) * (tile_rows - 1)) / tile_rows;
  }

  /// A group's offset, clamped to the m rows that there are.
  [[nodiscard]] RABBET_HOST_DEVICE int offset(int group, int64_t m) const {
    const int64_t at = group * offsets.stride;
    const int64_t given = offsets.dtype == DType::kInt64
                              ? static_cast<const int64_t*>(offsets.data)[at]
                              : static_cast<const int32_t*>(offsets.data)[at];
    return static_cast<int>(smaller(larger(given, 0), m));
  }

  /// The table's two halves: the rows, and the rows of tiles, that lie before a group. Each has one
  /// more entry, for the end of the last group.
  [[nodiscard]] RABBET_HOST_DEVICE int32_t& rows_before(int group) const { return table[group]; }
  [[nodiscard]] RABBET_HOST_DEVICE int32_t& tile_rows_before(int group) const {
    return table[groups + 1 + group];
  }

  /// Fills the table on the CPU. groups.cuh does so on a GPU.
  RABBET_HOST_DEVICE void fill_table(int64_t m, int tile_rows) const {
    rows_before(0) = tile_rows_before(0) = 0;
    for (int group = 0; group < groups; ++group) {
      rows_before(group + 1) = larger(rows_before(group), offset(group, m));
      const int rows = rows_before(group + 1) - rows_before(group);
      tile_rows_before(group + 1) = tile_rows_before(group) + (rows + tile_rows - 1) / tile_rows;
    }
  }

  template <class Index>
  [[nodiscard]] RABBET_HOST_DEVICE Index count(TileGrid<Index> grid) const {
    return tile_rows_before(groups) * grid.across;
  }

  template <class Index>
  [[nodiscard]] RABBET_HOST_DEVICE TilePlace<Index> place(TileGrid<Index> grid, Index index) const {
    // Bisects for the last group that starts at or before the tile, which is never an empty one.
    int group = 0;
    for (int after = groups; after - group > 1;) {
      const int middle = (group + after) / 2;
      const bool starts_later = tile_rows_before(middle) * grid.across > index;
      after = starts_later ? middle : after;
      group = starts_later ? group : middle;
    }
    const Index before = tile_rows_before(group);
    grid.down = tile_rows_before(group + 1) - before;
    const TilePlace<Index> within = AllTiles{}.place(grid, index - before * grid.across);
    return {within.down, within.across, group};
  }

  [[nodiscard]] RABBET_HOST_DEVICE GroupRows rows(int group, int64_t /*m*/) const {
    return {rows_before(group), rows_before(group + 1), group * b_rows_apart};
  }
};

/// For a kernel that is compiled for both schedulers.
using AnyScheduler = std::variant<AllTiles, GroupTiles>;

}  // namespace rabbet::detail
