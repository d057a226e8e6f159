// Tile schedulers: which tiles of out a product computes, and in which order.
#pragma once

#include <concepts>
#include <cstdint>

#include "rabbet/detail/arithmetic.h"

namespace rabbet::detail {

/// How a back end cuts out into tiles. Hopper counts them in 32 bits, and the others in 64.
template <class Index>
struct TileGrid {
  Index down;
  Index across;
  /// Tiles go down a band of this many before they go across, so that those in flight together
  /// form a square, whose operands stay in the cache.
  int band;
};

/// Where a tile lies, counted in tiles from the first row of its group.
template <class Index>
struct TilePlace {
  Index down;
  Index across;
  int group;
};

/// A group is rows of a and out that are multiplied by the same b.
struct GroupRows {
  int64_t first;
  int64_t end;
  int64_t first_of_b;
};

/// Numbers the tiles from 0 to count(grid) - 1. Unless kGrouped, all m rows are one group, and the
/// loops leave out what only several groups need.
template <class Scheduler>
concept TileScheduler =
    requires(const Scheduler scheduler, TileGrid<int> grid, int index, int64_t m) {
      { Scheduler::kGrouped } -> std::convertible_to<bool>;
      { scheduler.groups } -> std::convertible_to<int>;
      { scheduler.count(grid) } -> std::same_as<int>;
      { scheduler.place(grid, index) } -> std::same_as<TilePlace<int>>;
      { scheduler.rows(index, m) } -> std::same_as<GroupRows>;
    };

/// Every tile of the grid, band by band.
struct AllTiles {
  static constexpr bool kGrouped = false;
  // NOLINTNEXTLINE(readability-identifier-naming): other schedulers have this as a member
  static constexpr int groups = 1;

  [[nodiscard]] RABBET_HOST_DEVICE GroupRows rows(int /*group*/, int64_t m) const {
    return {0, m, 0};
  }

  template <class Index>
  [[nodiscard]] RABBET_HOST_DEVICE Index count(TileGrid<Index> grid) const {
    return grid.down * grid.across;
  }

  template <class Index>
  [[nodiscard]] RABBET_HOST_DEVICE TilePlace<Index> place(TileGrid<Index> grid, Index index) const {
    const Index top = index / grid.across / grid.band * grid.band;
    const Index within = index - top * grid.across;
    const Index height = smaller(grid.down - top, grid.band);
    return {top + within % height, within / height, 0};
  }
};

}  // namespace rabbet::detail
