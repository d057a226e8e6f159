// The plain Hamming search on Hopper.
#include "ops/bits/search/scan_sm90.cuh"

namespace rabbet::detail::sm90 {

void scan(const SearchProblem& problem, const SearchRound& round, const GpuSearchPlan& plan,
          const Queue& queue) {
  const Scan scan = describe_scan(problem, round, plan, kStepQueries, 1);
  const int64_t depth = ceil_div(problem.codes.length, kDepthBytes);
  if (plan.worker_lists == 2) return launch_scan<ScanBlock<2, true>>(scan, queue);
  if (depth <= 2) return launch_scan<ScanBlock<2, false>>(scan, queue);
  if (depth == 3) return launch_scan<ScanBlock<3, false>>(scan, queue);
  if (depth == 4) return launch_scan<ScanBlock<4, false>>(scan, queue);
  launch_scan<ScanBlock<0, false>>(scan, queue);
}

}  // namespace rabbet::detail::sm90
