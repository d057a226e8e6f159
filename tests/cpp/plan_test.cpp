// The plans of the GPU kernels, which need no GPU to test.
#include "product/plan.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "harness.h"
#include "ops/bits/product/kernels.h"
#include "ops/quant/product/kernels.h"
#include "ops/sparse/assembly/plan.h"

namespace rabbet::detail {
namespace {

constexpr DeviceCaps kH100{.cuda = true, .hopper = true, .sm_count = 132};

void expect_within_limits(const ProductShape& shape, const HopperPlan& plan, int sm_count) {
  EXPECT_LE(plan.shared_bytes, HopperPlan::kMaxSharedBytes);
  const TileWidths widths = shape.groups > 0 ? shape.traits.group_widths : shape.traits.widths;
  EXPECT_TRUE(widths.contains(plan.tile_columns));
  EXPECT_GE(plan.stages, 2);
  EXPECT_LE(plan.stages, HopperPlan::kMaxStages);
  EXPECT_LE(plan.blocks * plan.shared_bytes, sm_count * HopperPlan::kMaxSharedBytes);
  EXPECT_EQ(plan.blocks % plan.cluster_blocks(), 0);
  // The swizzle repeats every 8 rows, and TMA's boxes have at most 256.
  EXPECT_EQ(plan.box_rows % 8, 0);
  EXPECT_EQ(plan.loaded_rows % plan.box_rows, 0);
  EXPECT_EQ(plan.tile_columns % (8 * plan.cluster_rows), 0);
  EXPECT_GE(plan.loaded_rows, std::min<int64_t>(shape.m, plan.tile_rows()));
  EXPECT_GE(int64_t{plan.k_bytes} * plan.splits, shape.k_bytes);
  EXPECT_LE(plan.prefetched_bytes, shape.k_bytes);
  if (plan.splits > 1) {
    EXPECT_EQ(plan.clusters, plan.units.down * plan.units.across);
    EXPECT_EQ(plan.sharing_blocks(), 1);
    EXPECT_LE(plan.tile_columns, HopperPlan::kWidestSplitTile);
  }
  EXPECT_EQ(plan.staging_offset % 1024, 0);
  EXPECT_EQ(plan.barriers_offset % 8, 0);
  // wgmma reads a whole tile of a from the last stage, however few rows were loaded.
  EXPECT_LE((plan.stages - 1) * plan.stage_bytes() + plan.tile_rows() * kBlockBytes,
            plan.terms_offset);
}

void expect_each_tile_once(const ProductShape& shape, const HopperPlan& plan) {
  std::set<std::pair<int, int>> seen;
  for (int unit = 0; unit < plan.units.down * plan.units.across; ++unit) {
    for (int rank = 0; rank < plan.sharing_blocks(); ++rank) {
      const auto [row, column, row_class, group, end_row] =
          plan.origin(AllTiles{}.place(plan.units, unit), {0, shape.m, 0}, rank);
      const bool is_last = row + plan.tile_rows() == shape.m;
      ASSERT_TRUE(row % plan.tile_rows() == 0 || (is_last && plan.splits == 1));
      ASSERT_EQ(column % plan.tile_columns, 0);
      if (const int first = column * plan.classes + row_class; row < shape.m && first < shape.n) {
        // A cluster's second row of tiles may be past the edge, and so repeat the last.
        ASSERT_TRUE(seen.emplace(row, first).second || (is_last && plan.cluster_rows == 2));
      }
    }
  }
  int64_t across = 0;
  for (int row_class = 0; row_class < shape.classes; ++row_class) {
    across += ceil_div(ceil_div(shape.n - row_class, shape.classes), plan.tile_columns);
  }
  EXPECT_EQ(std::ssize(seen), ceil_div(shape.m, plan.tile_rows()) * across);
}

TEST(HopperPlans, CoverEachElementOnceWithinTheLimits) {
  constexpr KernelTraits kTraits[] = {kInt8Traits, kFloat8Traits, kBlockFloat8Traits, kBitTraits};
  std::mt19937 engine(0);
  const auto size = [&](double most_bits) {
    return static_cast<int64_t>(std::exp2(std::uniform_real_distribution(0.0, most_bits)(engine)));
  };
  for (int trial = 0; trial < 400; ++trial) {
    const ProductShape shape{size(13),
                             size(15),
                             size(21),
                             2 << trial % 3,
                             kTraits[trial / 3 % 4],
                             trial % 7 == 0 ? 4 : 1,
                             4 << trial / 9 % 3,
                             trial % 2 == 0};
    SCOPED_TRACE(testing::Message() << Dims({shape.m, shape.n, shape.k_bytes}));
    DeviceCaps caps = kH100;
    caps.sm_count = trial % 5 == 0 ? 15 : 132;
    const ProductPlan plan = plan_product(shape, caps);
    if (plan.path == ProductPath::kPortable) {
      // Only a long sum for a small result goes there, to be split further.
      EXPECT_GT(shape.k_bytes, 4096);
      EXPECT_LE(shape.m * shape.n, 64 * 64 * caps.sm_count);
      EXPECT_GT(plan.portable.splits, 1);
      continue;
    }
    expect_within_limits(shape, plan.hopper, caps.sm_count);
    expect_each_tile_once(shape, plan.hopper);
  }
}

TEST(HopperPlans, CoverEachGroupsRowsOnceWhateverTheOffsets) {
  unsigned seed = 0;
  for (const int groups : {1, 8, 128, 4096}) {
    for (const int m : {1, 50, 3000, 300000}) {
      const ProductShape shape{.m = m,
                               .n = 700,
                               .k_bytes = 2048,
                               .out_bytes = 2,
                               .traits = kBlockFloat8Traits,
                               .groups = groups,
                               .b_rows_apart = 700};
      const HopperPlan plan = plan_product(shape, kH100).hopper;
      expect_within_limits(shape, plan, kH100.sm_count);

      auto offsets = test::random_integers<int32_t>(groups, -1, m + 1, ++seed);
      if (seed % 3 != 0) std::sort(offsets.begin(), offsets.end());
      std::vector<int32_t> table(GroupTiles::table_size(groups));
      const GroupTiles tiles{{offsets.data(), DType::kInt32, 1}, groups, 700, table.data()};
      tiles.fill_table(m, plan.tile_rows());
      EXPECT_LE(tiles.count(plan.units), plan.units.down * plan.units.across);
      std::set<std::pair<int, int>> seen;
      int64_t rows = 0;
      for (int unit = 0; unit < tiles.count(plan.units); ++unit) {
        const TilePlace<int> place = tiles.place(plan.units, unit);
        const HopperPlan::Origin tile = plan.origin(place, tiles.rows(place.group, m), 0);
        ASSERT_LT(tile.row, tile.end_row);
        ASSERT_TRUE(seen.emplace(tile.row, tile.column).second);
        rows += std::min(plan.tile_rows(), tile.end_row - tile.row);
      }
      const int64_t end = std::clamp(*std::max_element(offsets.begin(), offsets.end()), 0, m);
      EXPECT_EQ(rows, end * plan.units.across);
    }
  }
}

TEST(HopperPlans, LeaveToThePortableKernelWhatTmaCannotAddress) {
  for (const ProductShape& shape :
       {ProductShape{8, 8, 0, 4}, {int64_t{1} << 31, 1, 16, 4}, {1, int64_t{1} << 29, 16, 4}}) {
    EXPECT_EQ(plan_product(shape, kH100).path, ProductPath::kPortable);
  }
}

TEST(SparsePlans, HaveRoomForTheTilesOfAnyRows) {
  for (const int64_t length : {kWarpSortKeys + 1, kTileKeys, kTileKeys + 1, 5 * kTileKeys + 1}) {
    for (const int64_t rows : {1, 2, 1000}) {
      EXPECT_LE(rows * ceil_div(length, kTileKeys), most_row_tiles(rows * length));
      EXPECT_GE(int64_t{kTileKeys} << merge_rounds(length), length);
    }
  }
}

}  // namespace
}  // namespace rabbet::detail
