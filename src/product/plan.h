// Which kernel runs a product, with which tiles: pure host functions, tested without a GPU.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/backend.h"
#include "core/layout.h"
#include "product/scheduler.h"
#include "rabbet/detail/arithmetic.h"

namespace rabbet::detail {

/// A block of K: what a Hopper stage holds of each row, as TMA's swizzle spans no more, and what a
/// hook is called for.
inline constexpr int kBlockBytes = 128;

/// A set of tile widths: multiples of 16, up to 256.
struct TileWidths {
  static constexpr int kStep = 16;
  static constexpr int kMost = 256;

  uint32_t bits = 0;

  constexpr TileWidths() = default;
  constexpr TileWidths(std::initializer_list<int> widths) {
    for (const int width : widths) bits |= 1U << width / kStep;
  }
  [[nodiscard]] constexpr bool contains(int width) const {
    return (bits >> width / kStep & 1) != 0;
  }

  friend bool operator==(TileWidths, TileWidths) = default;
};

/// What the planner must know of a family's kernels.
struct KernelTraits {
  TileWidths widths;             ///< A Hopper kernel is compiled for each of these.
  TileWidths group_widths = {};  ///< The same, for a grouped product.
  /// Of an operand, that any of the CPU's micro-kernels widens to one 32-bit word.
  int least_bytes_per_word = 4;
  int hook_cycles = 0;           ///< What the hook adds to each part of a step on Hopper.
  bool has_block_terms = false;  ///< See HasBlockTerms in product.h.
  bool sums_floats = false;      ///< The portable instruction then takes about twice as long.

  friend bool operator==(const KernelTraits&, const KernelTraits&) = default;
};

struct ProductShape {
  int64_t m;
  int64_t n;
  int64_t k_bytes;
  int64_t out_bytes;  ///< Of one element; 0 for a bit.
  KernelTraits traits = {};
  int classes = 1;  ///< See row_classes.
  int column_term_bytes = 8;
  bool corrects = false;     ///< The epilogue has a correction, and it is active.
  int groups = 0;            ///< 0 for a product that is not grouped.
  int64_t b_rows_apart = 0;  ///< See GroupTiles.
  /// b comes as K rows of N bytes, and not as N rows of K. Only the portable path can read that.
  bool row_major_b = false;

  friend bool operator==(const ProductShape&, const ProductShape&) = default;
};

/// TMA can address only rows that start at multiples of 16 bytes, and with few rows of a, copying b
/// would take twice as long as the product. But every `classes`-th row of b starts equally far past
/// such a multiple. So a tile takes its columns from one class, reads them from the multiple
/// before, and multiplies them by a copy of a that is shifted as far and padded with zeros.
///
/// Returns the number of classes, or 1 when b is aligned or is better copied.
int row_classes(int64_t m, const Rows& b, const DeviceCaps& caps);

/// On the CPU, a is first widened to 32-bit words. This is the room that a row takes, with one more
/// cache line for what a biased micro-kernel adds to that row's sums.
RABBET_HOST_DEVICE int64_t packed_pitch(int64_t words) { return round_up(words, 32) + 16; }
/// A micro-kernel reads up to 32 rows at once, and so past the last.
RABBET_HOST_DEVICE int64_t packed_rows(int64_t m) { return m + 32; }

/// The tiles of the Hopper kernel, and its shared memory, which it reads from here alone.
struct HopperPlan {
  static constexpr int kWarpgroupRows = 64;
  static constexpr int kStagingBytes = 16 * 128;  ///< A warp's rows, 128 bytes of each.
  static constexpr int kMaxSharedBytes = 227 * 1024;
  static constexpr int kMaxStages = 32;

  static constexpr int kWidestSplitTile = 128;
  /// With a hook, tiles up to this width have registers for the sums of two blocks of K, so that
  /// one is added while the next is multiplied.
  static constexpr int kWidestDoubledTile = 128;

  // The ring of a hook's terms; see sm90_block_terms.cuh. Narrow tiles take short steps, and so
  // need longer batches to hide the time that fetching one takes.
  static constexpr int kBatches = 2;
  static constexpr int kMostSpans = 3;
  RABBET_HOST_DEVICE static constexpr int batch_steps(int columns) {
    return columns > 128 ? 8 : 16;
  }

  int warpgroups;  ///< Those that multiply. Each owns 64 rows of the tile.
  int tile_columns;
  /// The blocks of a cluster, as a grid of tiles. Those in a column share b's tile and each loads
  /// a part of it for all; those in a row do so with a's.
  int cluster_rows;
  int cluster_columns;
  /// 1, 2 or 4. With more than one, a cluster is instead the blocks that sum parts of K for one
  /// tile.
  int splits;
  /// The rows of a in a stage. When they are fewer than the tile's, wgmma reads on into whatever
  /// follows them, and the sums of those rows are never stored.
  int loaded_rows;
  /// The rows of a that one TMA copy brings. A group's tile takes only as many copies as it has
  /// rows for.
  int box_rows;
  int stages;
  int staging_buffers;  ///< Each warp has so many, for results on their way out.

  int classes;
  int k_bytes;  ///< The part of K that one block sums.
  /// TMA makes up rows past the edge several times more slowly than it loads real ones. So a tile
  /// that would hang over moves up to start here, and some rows are stored twice, with equal bits.
  int last_tile_row;
  bool out_exceeds_l2;
  /// While the previous kernel ends, a block asks L2 for so many bytes of each of its rows of b.
  int prefetched_bytes;
  /// What the scheduler hands out is units: the tiles that one cluster computes together. With
  /// groups, `down` is the most that there can be.
  TileGrid<int> units;
  int blocks;
  int clusters;

  // Offsets in shared memory. The stages come first.
  int staging_offset;
  int inbox_offset;
  int terms_offset;
  int corrections_offset;
  int batches_offset;
  int batch_bytes;
  int groups_offset;
  int origin_offset;
  int batch_barriers_offset;
  int barriers_offset;
  int shared_bytes;

  [[nodiscard]] RABBET_HOST_DEVICE int tile_rows() const { return warpgroups * kWarpgroupRows; }
  [[nodiscard]] RABBET_HOST_DEVICE int sharing_blocks() const {
    return cluster_rows * cluster_columns;
  }
  [[nodiscard]] RABBET_HOST_DEVICE int cluster_blocks() const { return sharing_blocks() * splits; }
  [[nodiscard]] RABBET_HOST_DEVICE int loaded_warps() const { return (loaded_rows + 15) / 16; }
  /// With K split, each block of the cluster finishes the rows of some of the warps. Its inbox
  /// receives the other blocks' sums for those rows.
  [[nodiscard]] RABBET_HOST_DEVICE int inbox_bytes(int rank) const {
    return (loaded_warps() + splits - 1 - rank) / splits * (splits - 1) * 16 * tile_columns * 4;
  }
  [[nodiscard]] RABBET_HOST_DEVICE int stage_bytes() const {
    return (loaded_rows + tile_columns) * kBlockBytes;
  }

  /// The first element of a tile.
  struct Origin {
    int row;
    int column;  ///< Counts the columns of one class. In out it is column * classes + row_class.
    int row_class;
    int group;
    int end_row;  ///< Of the group.
  };

  [[nodiscard]] RABBET_HOST_DEVICE int column_of(Origin origin, int within) const {
    return (origin.column + within) * classes + origin.row_class;
  }

  /// The tile of the cluster's block `rank` in a unit.
  [[nodiscard]] RABBET_HOST_DEVICE Origin origin(TilePlace<int> unit, GroupRows rows,
                                                 int rank) const {
    const int row = static_cast<int>(rows.first) +
                    (unit.down * cluster_rows + rank % cluster_rows) * tile_rows();
    return {smaller(row, last_tile_row),
            (unit.across / classes * cluster_columns + rank / cluster_rows) * tile_columns,
            unit.across % classes, unit.group, static_cast<int>(rows.end)};
  }
};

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

/// See portable_plan.h.
struct PortablePlan {
  int tile;     ///< An index into kPortableTiles.
  int splits;   ///< So many blocks each sum a part of K for one tile.
  int k_bytes;  ///< That part.
};

enum class ProductPath : uint8_t { kCpu, kPortable, kHopper };

struct ProductPlan {
  ProductPath path;
  HopperPlan hopper;
  PortablePlan portable = {};
};

ProductPlan plan_product(const ProductShape& shape, const DeviceCaps& caps);

/// Makes this thread's Hopper plans use these tiles, or with null the cost model's again. Tests
/// reach every kernel this way, and the model is fitted to sweeps made this way.
void force_hopper_tiles(const HopperTiles* tiles);

}  // namespace rabbet::detail
