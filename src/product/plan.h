// Which kernel runs a product, with which tiles: pure host functions, tested without a GPU.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/layout.h"
#include "rabbet/detail/arithmetic.h"

namespace rabbet::detail {

enum class ProductKind : uint8_t { kInt8, kFloat8, kBits };

struct ProductShape {
  int64_t m;
  int64_t n;
  int64_t k_bytes;
  int64_t out_bytes;  ///< Of one element; 0 for a bit.
  bool has_factors = false;
  ProductKind kind = ProductKind::kInt8;
  int classes = 1;  ///< See row_classes.
  int column_term_bytes = 8;

  friend bool operator==(const ProductShape&, const ProductShape&) = default;
};

/// TMA can address only rows that start at multiples of 16 bytes, and with few rows of a, copying b
/// would take twice as long as the product. But every `classes`-th row of b starts equally far past
/// such a multiple. So a tile takes its columns from one class, reads them from the multiple
/// before, and multiplies them by a copy of a that is shifted as far and padded with zeros.
///
/// Returns the number of classes, or 1 when b is aligned or is better copied.
int row_classes(int64_t m, const Rows& b, const DeviceCaps& caps);

/// On the CPU, a is first widened to 32-bit words. The spare 16 keep rows from sharing cache sets,
/// and hold the row's bias.
RABBET_HOST_DEVICE int64_t packed_pitch(int64_t words) { return round_up(words, 32) + 16; }
/// Micro-kernels read whole groups of rows.
RABBET_HOST_DEVICE int64_t packed_rows(int64_t m) { return m + 32; }

/// The tiles of the Hopper kernel, and its shared memory, which it reads from here alone.
struct HopperPlan {
  static constexpr int kBlockBytes = 128;  ///< Of K in one stage: the span of TMA's swizzle.
  static constexpr int kWarpgroupRows = 64;
  static constexpr int kStagingBytes = 16 * 128;  ///< A warp's rows, 128 bytes of each.
  static constexpr int kMaxSharedBytes = 227 * 1024;
  static constexpr int kMaxStages = 32;

  static constexpr int kWidestSplitTile = 128;
  static constexpr int kTileColumns[] = {16, 32, 48, 64, 96, 128, 192, 256};

  int warpgroups;  ///< That multiply; each owns 64 rows of the tile.
  int tile_columns;
  /// The blocks of a cluster, as a grid of tiles. Those in a column share b's tile and each loads
  /// a part of it for all; those in a row do so with a's.
  int cluster_rows;
  int cluster_columns;
  /// 1, 2 or 4. With more than one, a cluster is instead the blocks that sum parts of K for one
  /// tile.
  int splits;
  /// Of a's tile that are loaded. With few rows, wgmma reads on into whatever follows, and the
  /// sums of those rows are never stored.
  int loaded_rows;
  int stages;
  int staging_buffers;  ///< For each warp.

  int classes;
  int k_bytes;  ///< Of one split.
  /// TMA makes up rows past the edge several times more slowly than it loads real ones. So a tile
  /// that would hang over moves up to start here, and some rows are stored twice, with equal bits.
  int last_tile_row;
  int band_units;  ///< See origin().
  bool out_exceeds_l2;
  /// Of each row of b, that a block asks L2 for while the previous kernel ends; or 0.
  int prefetched_bytes;
  int units_down;    ///< A unit is the tiles of one cluster.
  int units_across;  ///< Of all classes.
  int blocks;
  int clusters;

  // Offsets in shared memory. The stages come first.
  int staging_offset;
  int inbox_offset;
  int terms_offset;
  int factors_offset;
  int origin_offset;
  int barriers_offset;
  int shared_bytes;

  [[nodiscard]] RABBET_HOST_DEVICE int tile_rows() const { return warpgroups * kWarpgroupRows; }
  [[nodiscard]] RABBET_HOST_DEVICE int sharing_blocks() const {
    return cluster_rows * cluster_columns;
  }
  [[nodiscard]] RABBET_HOST_DEVICE int cluster_blocks() const { return sharing_blocks() * splits; }
  [[nodiscard]] RABBET_HOST_DEVICE int loaded_warps() const { return (loaded_rows + 15) / 16; }
  /// Of the other splits' sums, for the warps whose rows block `rank` finishes.
  [[nodiscard]] RABBET_HOST_DEVICE int inbox_bytes(int rank) const {
    return (loaded_warps() + splits - 1 - rank) / splits * (splits - 1) * 16 * tile_columns * 4;
  }
  [[nodiscard]] RABBET_HOST_DEVICE int stage_bytes() const {
    return (loaded_rows + tile_columns) * kBlockBytes;
  }

  struct Origin {
    int row;
    int column;  ///< Within the class: column * classes + row_class in out.
    int row_class;
  };

  [[nodiscard]] RABBET_HOST_DEVICE int column_of(Origin origin, int within) const {
    return (origin.column + within) * classes + origin.row_class;
  }

  /// The tile of block `rank` in a unit. Units go down a band of rows before they go across, so
  /// that those in flight form a square, whose operands stay in L2.
  [[nodiscard]] RABBET_HOST_DEVICE Origin origin(int unit, int rank) const {
    const int band = unit / units_across / band_units;
    const int within = unit - band * band_units * units_across;
    const int height = smaller(band_units, units_down - band * band_units);
    const int down = band * band_units + within % height;
    const int across = within / height;
    return {smaller((down * cluster_rows + rank % cluster_rows) * tile_rows(), last_tile_row),
            (across / classes * cluster_columns + rank / cluster_rows) * tile_columns,
            across % classes};
  }
};

/// Float8 sums take twice the registers. Bits are stored in whole words, and have three epilogues
/// to compile for each width.
constexpr bool has_hopper_kernel(ProductKind kind, int columns) {
  if (kind == ProductKind::kBits) return columns >= 32 && columns % 3 != 0;
  return kind == ProductKind::kInt8 || columns <= 192;
}

struct HopperTiles {
  int warpgroups;
  int tile_columns;
  int cluster_rows;
  int cluster_columns;
  int shared_budget = HopperPlan::kMaxSharedBytes;
  int splits = 1;
};

/// Everything that follows from a choice of tiles.
HopperPlan lay_out_hopper(const ProductShape& shape, const HopperTiles& tiles, int sm_count);

enum class ProductPath : uint8_t { kCpu, kPortable, kHopper };

struct ProductPlan {
  ProductPath path;
  HopperPlan hopper;
};

ProductPlan plan_product(const ProductShape& shape, const DeviceCaps& caps);

/// Makes this thread's Hopper plans use these tiles, or with null the cost model's again. Tests
/// reach every kernel this way, and the model is fitted to sweeps made this way.
void force_hopper_tiles(const HopperTiles* tiles);

}  // namespace rabbet::detail
