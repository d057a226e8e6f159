// Summing the triplets of each block on the GPU. A few threads sum an ordinary block. A crowded
// one, which has more than kMostInOrder sources, is left to a second kernel and whole thread
// blocks.
#include "cuda/scalar.cuh"
#include "ops/sparse/assembly/kernels.h"
#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {
namespace {

static_assert(kThreads == kPartialSums);
/// A probe looks at kProbeLength neighbouring sources. At this spacing, every crowded block holds a
/// whole probe.
constexpr int kProbeLength = 24;
constexpr int kProbeSpacing = kMostInOrder - kProbeLength;

/// Adding a term to this leaves the term's own bits, which 0.0 would not do for -0.0.
template <class T>
constexpr Sum<T> kNoTerms = -Sum<T>{0};

/// size / kEach neighbouring threads own a block, and have kFlight sources' loads in flight.
template <class T, int kEach, int kFlight = kEach == 1 ? 4 : 2>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 5
                                            : kEach == 4   ? 6
                                                           : 8)
    sum_blocks_kernel(GatherProblem problem) {
  const uint32_t size = problem.block_rows * problem.block_cols;
  const uint32_t team = size / kEach;
  const int64_t threads = int64_t{problem.blocks.size()} * team;
  for (int64_t thread = global_thread(); thread < threads; thread += grid_threads()) {
    const auto [block, member] = divide(thread, team);
    const int32_t begin = __ldg(problem.blocks.offsets + block);
    int32_t left = __ldg(problem.blocks.offsets + block + 1) - begin;
    if (left > kMostInOrder) continue;
    const T* values = static_cast<const T*>(problem.values) + member;
    Sum<T> sums[kEach];
#pragma unroll
    for (int e = 0; e < kEach; ++e) sums[e] = kNoTerms<T>;
#pragma unroll 1
    for (const int32_t* next = problem.sources + begin; left > 0;
         left -= kFlight, next += kFlight) {
      uint32_t sources[kFlight];
      T terms[kFlight][kEach];
#pragma unroll
      for (int i = 0; i < kFlight; ++i) sources[i] = i < left ? __ldg(next + i) : 0;
#pragma unroll
      for (int i = 0; i < kFlight * kEach; ++i) {
        const T* from = values + uint64_t{sources[i / kEach]} * size;
        terms[i / kEach][i % kEach] = i / kEach < left ? from[i % kEach * team] : T{};
      }
#pragma unroll
      for (int i = 0; i < kFlight * kEach; ++i) {
        if (i / kEach < left) sums[i % kEach] += static_cast<Sum<T>>(terms[i / kEach][i % kEach]);
      }
    }
    T* out = static_cast<T*>(problem.out) + block * size + member;
#pragma unroll
    for (int e = 0; e < kEach; ++e) out[e * team] = static_cast<T>(sums[e]);
  }
}

/// Returns the crowded block whose first probe is at source `at`, or -1 if there is none.
__device__ int32_t crowded_block_at(const GatherProblem& problem, int64_t at) {
  const int32_t* offsets = problem.blocks.offsets;
  const int32_t blocks = problem.blocks.size();
  if (at + kProbeLength > offsets[blocks]) return -1;
  // A block's sources ascend, which spares most probes the search.
  bool ascends = true;
#pragma unroll
  for (int i = 1; i < kProbeLength; ++i) {
    ascends &= problem.sources[at + i - 1] < problem.sources[at + i];
  }
  if (!ascends) return -1;
  const int32_t block = lower_bound<int32_t>(offsets + 1, 0, blocks, at + 1);
  const bool crowded = offsets[block + 1] - offsets[block] > kMostInOrder;
  return crowded && at - offsets[block] < kProbeSpacing ? block : -1;
}

/// The whole thread block sums one element of a crowded block.
template <class T>
__device__ void sum_crowded(const GatherProblem& problem, int64_t block, uint32_t element) {
  constexpr int kFlight = 16;
  __shared__ Sum<T> partials[kPartialSums];
  const uint32_t size = problem.block_rows * problem.block_cols;
  const T* values = static_cast<const T*>(problem.values) + element;
  const uint32_t end = problem.blocks.offsets[block + 1];
  uint32_t sources[kFlight];
  const auto fetch_sources = [&](uint32_t first) {
#pragma unroll
    for (int i = 0; i < kFlight; ++i) {
      sources[i] = __ldg(problem.sources + smaller(first + i * kPartialSums, end - 1));
    }
  };
  Sum<T> sum = kNoTerms<T>;
  uint32_t first = problem.blocks.offsets[block] + threadIdx.x;
#pragma unroll 1
  for (fetch_sources(first); first < end; first += kFlight * kPartialSums) {
    T terms[kFlight];
#pragma unroll
    for (int i = 0; i < kFlight; ++i) terms[i] = values[uint64_t{sources[i]} * size];
    fetch_sources(first + kFlight * kPartialSums);
#pragma unroll
    for (int i = 0; i < kFlight; ++i) {
      if (first + i * kPartialSums < end) sum += static_cast<Sum<T>>(terms[i]);
    }
  }
  __syncthreads();
  partials[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll 15
  for (int i = 1; i < kPartialSums; ++i) sum += partials[i];
  static_cast<T*>(problem.out)[block * size + element] = static_cast<T>(sum);
}

/// Sums the crowded blocks. Finding them by probes spreads them over the GPU, even when they are
/// neighbours. `team` thread blocks share each one.
template <class T>
__global__ void __launch_bounds__(kThreads, 3) sum_crowded_kernel(GatherProblem problem, int team) {
  __shared__ int32_t found[kThreads];
  const uint32_t size = problem.block_rows * problem.block_cols;
  const int64_t teams = gridDim.x / team;
  for (int64_t base = 0; base * kProbeSpacing < problem.blocks.room; base += teams * kThreads) {
    const int64_t probe = base + threadIdx.x * teams + blockIdx.x / team;
    const int32_t mine = crowded_block_at(problem, probe * kProbeSpacing);
    if (__syncthreads_or(mine >= 0) == 0) continue;
    found[threadIdx.x] = mine;
    __syncthreads();
#pragma unroll 1
    for (const int32_t block : found) {
      if (block < 0) continue;
      for (uint32_t e = blockIdx.x % team; e < size; e += team) sum_crowded<T>(problem, block, e);
    }
  }
}

}  // namespace

void sum_blocks(const GatherProblem& problem, const Queue& queue) {
  const int64_t size = problem.block_rows * problem.block_cols;
  const int each = size % 4 == 0 ? 4 : size % 3 == 0 ? 3 : 1;
  visit(ValueTypes{}, problem.dtype, [&]<class T>(T) {
    const auto kernel = each == 4   ? sum_blocks_kernel<T, 4>
                        : each == 3 ? sum_blocks_kernel<T, 3>
                                    : sum_blocks_kernel<T, 1>;
    launch(kernel, looping_grid(problem.blocks.most * size / each, queue), queue.stream, problem);
    if (problem.blocks.room <= kMostInOrder) return;
    const int team = smaller<int64_t>(size, 16);
    const int64_t teams = smaller(ceil_div(problem.blocks.room, kProbeSpacing),
                                  ceil_div(3 * queue.caps.sm_count, team));
    launch(sum_crowded_kernel<T>, {teams * team, kThreads}, queue.stream, problem, team);
  });
}

}  // namespace rabbet::detail::gpu
