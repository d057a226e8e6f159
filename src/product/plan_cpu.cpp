#include "product/plan_cpu.h"

#include "product/plan.h"
#include "rabbet/detail/arithmetic.h"

namespace rabbet::detail {
namespace {

// Costs are counted in steps of a micro-kernel, of which a core takes about 5,000 in a microsecond.
constexpr double kStepsForVectorOfA = 2;   ///< To bring it from another cache.
constexpr double kStepsForVectorOfB = 10;  ///< To bring it, widen it and put it in a panel.
constexpr double kStepsForResult = 1;
constexpr double kStepsForTask = 500;
constexpr double kStepsForTeam = 20'000;  ///< To start the other threads and wait for them.

double task_steps(const CpuProductShape& shape, int64_t rows, int64_t columns) {
  const auto height = static_cast<double>(rows);
  const auto width = static_cast<double>(columns);
  const double for_vector =
      height * kStepsForVectorOfA + width * (kStepsForVectorOfB + height / shape.rows_per_step);
  return kStepsForTask + static_cast<double>(ceil_div(shape.words, shape.lanes)) * for_vector +
         height * width * kStepsForResult;
}

int64_t tasks_down(const CpuProductShape& shape, const CpuProductPlan& plan) {
  return shape.groups * ceil_div(ceil_div(shape.rows, shape.groups), plan.task_rows);
}

/// The tasks of the thread that has the most.
int64_t turns_of(const CpuProductShape& shape, const CpuProductPlan& plan, int threads) {
  return ceil_div(tasks_down(shape, plan) * ceil_div(shape.columns, plan.task_columns), threads);
}

/// The steps until the last thread is done.
double steps_of(const CpuProductShape& shape, const CpuProductPlan& plan, int threads) {
  const int64_t columns = smaller(shape.columns, plan.task_columns);
  const double usual = task_steps(shape, ceil_div(shape.rows, tasks_down(shape, plan)), columns);
  const double longest = task_steps(shape, smaller(shape.most_rows, plan.task_rows), columns);
  return static_cast<double>(turns_of(shape, plan, threads) - 1) * usual + longest;
}

Widener widener_for(const CpuProductShape& shape, const CpuProductPlan& plan, int threads) {
  if (!plan.threaded) return Widener::kCaller;
  const int64_t own_words = plan.task_rows * CpuProductPlan::kMostColumns +
                            (plan.task_rows + 1) * packed_pitch(shape.words);
  // With more turns than this, the costs of sharing are spread thinly enough.
  constexpr int kMostTurns = 4;
  if (own_words <= CpuProductPlan::kThreadWords && turns_of(shape, plan, threads) <= kMostTurns) {
    return Widener::kEachThread;
  }
  // One thread takes this many words back from the others' caches while a team would start.
  constexpr int64_t kWordsForTeam = 4096;
  return shape.rows * shape.words > kWordsForTeam ? Widener::kTeam : Widener::kCaller;
}

}  // namespace

CpuProductPlan plan_cpu_product(const CpuProductShape& shape, int threads) {
  const auto rows_of = [&](int64_t parts) {
    return static_cast<int>(round_up(ceil_div(shape.most_rows, parts), shape.tile_rows));
  };
  const int64_t fewest_parts = ceil_div(shape.most_rows, shape.most_task_rows);
  CpuProductPlan best{rows_of(fewest_parts), CpuProductPlan::kMostColumns, false};
  if (threads == 1) return best;
  double least = steps_of(shape, best, 1);
  // Narrower tasks read a more often, and lower ones turn the same part of b into panels again.
  for (int64_t parts = fewest_parts; least > kStepsForTeam; parts *= 2) {
    for (int columns = CpuProductPlan::kMostColumns; columns >= shape.tile_columns; columns /= 2) {
      const CpuProductPlan plan{rows_of(parts), columns, true};
      const double steps = kStepsForTeam + steps_of(shape, plan, threads);
      if (steps < least) {
        best = plan;
        least = steps;
      }
    }
    if (parts >= threads || rows_of(parts) == shape.tile_rows) break;
  }
  best.widener = widener_for(shape, best, threads);
  return best;
}

}  // namespace rabbet::detail
