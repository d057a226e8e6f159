// The bits set in each row, which turn a tensor core's count of common bits into a distance.
#include "cuda/overlap.cuh"
#include "ops/bits/product/kernels.h"
#include "product/row_sums.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 256;

/// The rows of a, then those of b, in one launch.
__global__ void __launch_bounds__(kThreads)
    popcounts_kernel(Rows a, Rows b, DistanceEpilogue distance, int team) {
  follow_previous_kernel();
  const int64_t index = global_thread() / team;
  const bool in_a = index < a.count;
  const Rows rows = in_a ? a : b;
  const int64_t row = in_a ? index : index - a.count;
  const int32_t sum = sum_row(rows, row, team, [](uint32_t word) { return __popc(word); });
  if (row < rows.count && threadIdx.x % team == 0) {
    (in_a ? distance.a_popcounts : distance.b_popcounts)[row] = sum;
  }
}

}  // namespace

void count_bits(const Product& product, const DistanceEpilogue& distance, const Queue& queue) {
  // Half the usual team: each lane has more loads in flight, and there are fewer waves of blocks.
  const int team = team_for_rows(product.a.length / 2);
  const Grid grid{ceil_div((product.a.count + product.b.count) * team, kThreads), kThreads};
  launch(popcounts_kernel, starting_early(grid, queue), queue.stream, product.a, product.b,
         distance, team);
}

}  // namespace rabbet::detail::gpu
