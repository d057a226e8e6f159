// The plans of the portable product, which need no GPU to test.
#include "product/portable_plan.h"

#include "harness.h"
#include "ops/quant/product/kernels.h"

namespace rabbet::detail {
namespace {

/// An RTX 3060, an RTX 3090, an A100 and an RTX 5090.
constexpr int kSmCounts[] = {28, 82, 108, 170};

int64_t blocks_of(const ProductShape& shape, const PortablePlan& plan) {
  const PortableTile& tile = kPortableTiles[plan.tile];
  return ceil_div(shape.m, tile.rows) * ceil_div(shape.n, tile.columns) * plan.splits;
}

void expect_sound(const ProductShape& shape, int use, int sm_count) {
  SCOPED_TRACE(testing::Message() << Dims({shape.m, shape.n, shape.k_bytes, sm_count}));
  const ProductPlan whole = plan_product(shape, {.cuda = true, .sm_count = sm_count});
  ASSERT_EQ(whole.path, ProductPath::kPortable);
  const PortablePlan& plan = whole.portable;
  const PortableTile& tile = kPortableTiles[plan.tile];
  EXPECT_NE(tile.uses & use, 0);
  // The splits cover K, none is empty, and each starts at a step and at a block of a hook.
  EXPECT_GE(int64_t{plan.splits} * plan.k_bytes, shape.k_bytes);
  EXPECT_LT(int64_t{plan.splits - 1} * plan.k_bytes, larger<int64_t>(shape.k_bytes, 1));
  EXPECT_EQ(plan.k_bytes % tile.step_bytes, 0);
  EXPECT_EQ(plan.k_bytes % kBlockBytes, 0);
  if (plan.splits > 1) {
    EXPECT_EQ(shape.groups, 0);
    EXPECT_LE(4 * shape.m * shape.n * plan.splits, kMostPartialSumBytes);
  }
}

TEST(PortablePlans, CoverKWithATileThatTheFamilyHas) {
  for (const int sm_count : kSmCounts) {
    for (const int64_t m : {1, 17, 130, 1100, 70000}) {
      for (const int64_t n : {1, 1000, 28672}) {
        for (const int64_t k : {0, 1, 129, 4100, 131071}) {
          expect_sound({m, n, k, 2, kInt8Traits}, kIntegerSums, sm_count);
          expect_sound({m, n, k, 2, kBlockFloat8Traits}, kFloatSums, sm_count);
          ProductShape shape{m, n, k, 2, kInt8Traits};
          shape.row_major_b = true;
          expect_sound(shape, kRowMajorB, sm_count);
          shape = {m, n, k, 2, kFloat8Traits};
          shape.groups = 8;
          expect_sound(shape, kFloatSums, sm_count);
        }
      }
    }
  }
}

TEST(PortablePlans, KeepMostSmsBusyOnALongSum) {
  for (const int sm_count : kSmCounts) {
    for (const int64_t m : {1, 64, 256}) {
      const ProductShape shape{m, 1024, 65536, 2, kInt8Traits};
      EXPECT_GE(2 * blocks_of(shape, plan_portable(shape, sm_count)), sm_count) << m;
    }
  }
}

TEST(PortablePlans, TakeFromHopperOnlyALongSumForASmallResult) {
  constexpr DeviceCaps kHopper{.cuda = true, .hopper = true, .sm_count = 132};
  EXPECT_EQ(plan_product({64, 64, 131056, 4, kInt8Traits}, kHopper).path, ProductPath::kPortable);
  EXPECT_EQ(plan_product({64, 64, 4096, 4, kInt8Traits}, kHopper).path, ProductPath::kHopper);
  EXPECT_EQ(plan_product({1, 4096, 131056, 4, kInt8Traits}, kHopper).path, ProductPath::kHopper);
}

TEST(PortablePlans, GiveALargeProductLargeTilesAndAllOfK) {
  for (const int sm_count : kSmCounts) {
    const PortablePlan plan = plan_portable({8192, 8192, 8192, 2, kInt8Traits}, sm_count);
    EXPECT_GE(kPortableTiles[plan.tile].rows * kPortableTiles[plan.tile].columns, 128 * 128);
    EXPECT_EQ(plan.splits, 1);
  }
}

TEST(PortablePlans, ReadARowMajorBOnlyInWholePiecesAndForFewRows) {
  constexpr DeviceCaps kHopper{.cuda = true, .hopper = true, .sm_count = 132};
  const auto b = [](int64_t n, int64_t pitch) { return Rows{nullptr, DType::kInt8, 99, n, pitch}; };
  EXPECT_TRUE(reads_row_major_b(2, b(4096, 4112), kHopper));
  EXPECT_FALSE(reads_row_major_b(2, b(4090, 4096), kHopper));
  EXPECT_FALSE(reads_row_major_b(2, b(4096, 4100), kHopper));
  EXPECT_FALSE(reads_row_major_b(4096, b(4096, 4096), kHopper));
  EXPECT_FALSE(reads_row_major_b(2, b(4096, 4096), {}));

  ProductShape shape{2, 4096, 99, 2, kInt8Traits};
  shape.row_major_b = true;
  EXPECT_EQ(plan_product(shape, kHopper).path, ProductPath::kPortable);
}

}  // namespace
}  // namespace rabbet::detail
