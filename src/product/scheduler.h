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

/// Where a tile lies, counted in tiles.
template <class Index>
struct TilePlace {
  Index down;
  Index across;
};

/// Numbers the tiles from 0 to count(grid) - 1.
template <class Scheduler>
concept TileScheduler = requires(const Scheduler scheduler, TileGrid<int> grid, int index) {
  { scheduler.count(grid) } -> std::same_as<int>;
  { scheduler.place(grid, index) } -> std::same_as<TilePlace<int>>;
};

/// Every tile of the grid, band by band.
struct AllTiles {
  template <class Index>
  [[nodiscard]] RABBET_HOST_DEVICE Index count(TileGrid<Index> grid) const {
    return grid.down * grid.across;
  }

  template <class Index>
  [[nodiscard]] RABBET_HOST_DEVICE TilePlace<Index> place(TileGrid<Index> grid, Index index) const {
    const Index top = index / grid.across / grid.band * grid.band;
    const Index within = index - top * grid.across;
    const Index height = smaller<Index>(grid.band, grid.down - top);
    return {top + within % height, within / height};
  }
};

}  // namespace rabbet::detail
