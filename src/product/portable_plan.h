// The tiles of the portable product, and the choice among them: pure host functions, tested without
// a GPU.
#pragma once

#include <iterator>
#include <optional>

#include "product/plan.h"

namespace rabbet::detail {

/// What a block may have on sm_86, sm_89 and sm_120, which have the least.
inline constexpr int kPortableSharedBytes = 99 * 1024;

/// The kinds of product that want different tiles, as bits of a set.
enum PortableUse : uint8_t {
  kIntegerSums = 1,
  kFloatSums = 2,  ///< With a hook, these need registers for twice as many sums.
  kAnySums = kIntegerSums | kFloatSums,
  kRowMajorB = 4,  ///< See ProductShape.
};

/// A family compiles a kernel for each tile that it has a use for.
struct PortableTile {
  int uses;
  int rows;
  int columns;
  /// The block's warps, as a grid over the tile's rows, its columns and each step of K.
  int warps_down;
  int warps_across;
  int warps_deep;
  int step_bytes;  ///< What a stage holds of each row: whole blocks of K.
  /// A kernel whose terms leave no room for so many stages has fewer.
  int most_stages;
};

inline constexpr PortableTile kPortableTiles[] = {
    {kIntegerSums, 128, 128, 2, 2, 1, 128, 3}, {kAnySums, 64, 128, 1, 4, 1, 128, 4},
    {kAnySums, 64, 64, 1, 2, 2, 128, 6},       {kAnySums, 32, 64, 1, 2, 4, 256, 4},
    {kAnySums, 16, 32, 1, 1, 4, 256, 6},       {kRowMajorB, 32, 128, 1, 4, 1, 128, 4},
};
inline constexpr int kPortableTileCount = std::size(kPortableTiles);

/// The workspace that splitting K may take. More sums would leave L2, and cost more than they save.
inline constexpr int64_t kMostPartialSumBytes = 32 << 20;

/// The tile and the splits that a cost model finds fastest.
PortablePlan plan_portable(const ProductShape& shape, int sm_count);

/// Whether to read a row-major b where it lies, for m rows of a. With many rows it pays to turn b
/// first, and so reach the larger tiles and Hopper's kernels.
bool reads_row_major_b(int64_t m, const Rows& b, const DeviceCaps& caps);

/// Makes this thread's portable plans use this tile and so many splits, where the product has a
/// use for it. A tile of -1 restores the cost model. Tests and sweeps reach every kernel this way.
void force_portable_tile(int tile, int splits);

/// The plan that force_portable_tile asks for, if any. A short K gets fewer splits.
std::optional<PortablePlan> forced_portable_plan(const ProductShape& shape);

}  // namespace rabbet::detail
