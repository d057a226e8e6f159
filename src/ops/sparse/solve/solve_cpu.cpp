// The passes of a solve on the CPU. Sums are formed in fixed parts, so the thread count changes no
// bit.
#include "ops/sparse/solve/block_jacobi.h"
#include "ops/sparse/solve/passes.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

constexpr int64_t kGrainElements = 1 << 13;

template <class Work>
void run(const SolveProblem& problem) {
  if (Work::kInStep && problem.state->stopped != 0) return;
  const int64_t rows = problem.matrix.grid_rows;
  const auto side = static_cast<int32_t>(problem.matrix.block_rows);
  const int64_t part_rows = larger(ceil_div(rows, kMostParts), ceil_div(kGrainElements, side));
  const int64_t parts = ceil_div(rows, part_rows);
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    // No store can alias a local copy, so its members stay in registers.
    const SolveProblem own = problem;
    const Work work(own);
    for (int64_t part = begin; part < end; ++part) {
      double sums[larger(Work::kSums, 1)] = {};
      const int64_t last = smaller((part + 1) * part_rows, rows) * side;
      int32_t line = 0;
      for (int64_t i = part * part_rows * side; i < last; ++i) {
        work(i, line, sums);
        line = line + 1 == side ? 0 : line + 1;
      }
      for (int s = 0; s < Work::kSums; ++s) own.parts[s * kMostParts + part] = sums[s];
    }
  });
  double sums[larger(Work::kSums, 1)] = {};
  for (int s = 0; s < Work::kSums; ++s) {
    for (int64_t part = 0; part < parts; ++part) sums[s] += problem.parts[s * kMostParts + part];
  }
  Work(problem).finish(sums);
}

}  // namespace

void prepare_solve(const SolveProblem& problem, const Queue& /*queue*/) {
  *problem.state = {};
  if (problem.inverses == nullptr) return;
  const int64_t side = problem.matrix.block_rows;
  parallel_for(problem.matrix.grid_rows, ceil_div(kGrainElements, side * side * side),
               [&](int64_t begin, int64_t end) {
                 visit<float, double>(problem.matrix.dtype, [&]<class T>(T) {
                   for (int64_t row = begin; row < end; ++row) {
                     invert_diagonal_block<T, Alone>(problem, row);
                   }
                 });
               });
}

void run_pass(Pass pass, const SolveProblem& problem, const Queue& /*queue*/) {
  visit_pass(problem.matrix.dtype, pass, [&]<class Work>(Work*) { run<Work>(problem); });
}

}  // namespace rabbet::detail::RABBET_TARGET
