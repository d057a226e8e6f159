// How the CPU chooses its instruction set, and divides a product between threads.
#include "product/plan_cpu.h"

#include <gtest/gtest.h>

#include "cpu/isa.h"
#include "rabbet/detail/arithmetic.h"

namespace rabbet::detail {
namespace {

/// An int8 product on AVX-512.
CpuProductShape shape_of(int64_t m, int64_t n, int64_t k) {
  return {.rows = m,
          .groups = 1,
          .most_rows = m,
          .columns = n,
          .words = round_up(k, 64) / 4,
          .lanes = 16,
          .tile_rows = 8,
          .tile_columns = 32,
          .most_task_rows = CpuProductPlan::kMostRows,
          .rows_per_step = 1};
}

int64_t tasks_of(const CpuProductShape& shape, int threads) {
  const CpuProductPlan plan = plan_cpu_product(shape, threads);
  if (!plan.threaded) return 1;
  return ceil_div(shape.rows, plan.task_rows) * ceil_div(shape.columns, plan.task_columns);
}

TEST(CpuPlan, TasksAreWholeTilesThatFitTheirBuffer) {
  for (const int64_t m : {1, 7, 100, 512, 513, 100'000}) {
    for (const int64_t n : {1, 100, 5000}) {
      for (const int threads : {1, 2, 16, 1024}) {
        const CpuProductPlan plan = plan_cpu_product(shape_of(m, n, 4096), threads);
        EXPECT_TRUE(plan.task_rows > 0 && plan.task_rows % 8 == 0);
        EXPECT_LE(plan.task_rows, CpuProductPlan::kMostRows);
        EXPECT_TRUE(plan.task_columns == 32 || plan.task_columns == 64);
      }
    }
  }
}

TEST(CpuPlan, ANarrowProductHasWorkForEveryThread) {
  EXPECT_GE(tasks_of(shape_of(16, 512, 4096), 16), 16);
  EXPECT_GE(tasks_of(shape_of(256, 64, 4096), 16), 16);
}

TEST(CpuPlan, AThreadWidensItsOwnRowsOnlyIfTheyFitItsStack) {
  EXPECT_EQ(plan_cpu_product(shape_of(16, 512, 4096), 16).widener, Widener::kEachThread);
  EXPECT_EQ(plan_cpu_product(shape_of(16, 512, 65'536), 16).widener, Widener::kTeam);
}

TEST(CpuPlan, ATinyProductWakesNoThread) { EXPECT_EQ(tasks_of(shape_of(8, 128, 128), 16), 1); }

TEST(InstructionSets, ACapGivesNoLaterSetAndLosesNoEarlierOne) {
  for (int index = 0; index < std::ssize(cpu::isa_names()); ++index) {
    const auto cap = static_cast<Isa>(index);
    EXPECT_LE(cpu::best_isa(cap), cap);
    if (cap >= cpu::best_isa()) {
      EXPECT_EQ(cpu::best_isa(cap), cpu::best_isa());
    }
  }
}

}  // namespace
}  // namespace rabbet::detail
