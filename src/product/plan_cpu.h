// How the CPU's product is cut into tasks for its threads.
#pragma once

#include <cstdint>

namespace rabbet::detail {

/// A product and its micro-kernel, as far as the division depends on them.
struct CpuProductShape {
  int64_t rows;       ///< Of all groups together.
  int64_t groups;     ///< Those that have rows.
  int64_t most_rows;  ///< In one group.
  int64_t columns;
  int64_t words;  ///< In a widened row of either operand.
  int lanes;      ///< The words in a vector.
  /// A task is whole tiles of the micro-kernel.
  int tile_rows;
  int tile_columns;
  int most_task_rows;  ///< At most CpuProductPlan::kMostRows.
  /// The rows for which one vector of b is multiplied in the time of one step.
  int rows_per_step;
};

/// Who widens a.
enum class Widener : uint8_t {
  kCaller,
  kTeam,
  /// Each thread widens the rows of its own tasks, onto its stack. That repeats work, but saves
  /// starting the team twice, and moving the result from one core's cache to all the others.
  kEachThread,
};

struct CpuProductPlan {
  /// A task's sums (128 KiB) stay in L2. It may have more rows only to fill its last tile.
  static constexpr int kMostRows = 512;
  static constexpr int kMostColumns = 64;
  /// A thread's room for a task's sums, in rows of kMostColumns, and then for its own rows of a.
  static constexpr int kThreadWords = 48 * 1024;

  int task_rows;
  int task_columns;  ///< A power of two.
  bool threaded;     ///< Whether the work is worth waking other threads for.
  Widener widener = Widener::kCaller;
};

/// The largest tasks that keep all threads busy until the end. No result depends on the choice.
CpuProductPlan plan_cpu_product(const CpuProductShape& shape, int threads);

}  // namespace rabbet::detail
