#include "ops/foreach/math.h"

namespace rabbet::detail::gpu {
namespace {

/// Turns the tensors' sums into norms. It runs as a single block.
template <class Order>
__global__ void __launch_bounds__(kChunkThreads) finish_norms_kernel(NormProblem problem) {
  double total = Order::identity();
  for (int64_t i = threadIdx.x; i < problem.count; i += kChunkThreads) {
    total = Order::combine(total, problem.sums[i]);
    if (!problem.total) write_norm(problem, i, Order::finish(problem.sums[i]));
  }
  total = combine_block<Order>(total);
  if (problem.total && threadIdx.x == 0) write_norm(problem, 0, Order::finish(total));
}

}  // namespace

void update_lists(const ListProblem& problem, const TypedBatch& batch, const Queue& queue) {
  update_lists_with<GpuRunner>(problem, batch, queue.stream);
}

void sum_lists(const NormProblem& problem, const TypedBatch& batch, const Queue& queue) {
  sum_lists_with<GpuRunner>(problem, batch, queue.stream);
}

void finish_norms(const NormProblem& problem, const Queue& queue) {
  visit_order(problem.order, [&]<class Order>(Order) {
    launch(finish_norms_kernel<Order>, {1, kChunkThreads}, queue.stream, problem);
  });
}

}  // namespace rabbet::detail::gpu
