// The passes over a matrix's values on the GPU.
#include "cuda/scalar.cuh"
#include "ops/sparse/kernels.h"
#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {
namespace {

static_assert(kThreads == kPartialSums);
constexpr int kCopiesInFlight = 8;
/// A block of more than kMostInOrder sources holds a whole probe.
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

/// The block of more than kMostInOrder sources whose first probe is at `at`, or -1.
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

/// The blocks that sum_blocks_kernel leaves out. Probes of the sources find them, so that they are
/// spread over the GPU even when they are neighbours. `team` thread blocks share each one.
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

/// A thread keeps to the same elements of every block that it copies, so it divides only once.
template <class Bits>
__global__ void __launch_bounds__(kThreads, sizeof(Bits) == 8 ? 4 : 6)
    copy_blocks_kernel(GatherProblem problem, bool transposes) {
  const uint32_t rows = problem.block_rows;
  const uint32_t cols = problem.block_cols;
  const uint32_t size = rows * cols;
  const uint32_t team = smaller(size, kThreads);
  const uint32_t teams = kThreads / team;
  if (threadIdx.x >= teams * team) return;
  const uint32_t count = problem.blocks.size();
  for (uint32_t element = threadIdx.x % team; element < size; element += team) {
    const Bits* values = static_cast<const Bits*>(problem.values) +
                         (transposes ? element % rows * cols + element / rows : element);
    Bits* out = static_cast<Bits*>(problem.out) + element;
    for (uint32_t first = blockIdx.x * teams * kCopiesInFlight + threadIdx.x / team; first < count;
         first += gridDim.x * teams * kCopiesInFlight) {
      int32_t sources[kCopiesInFlight];
      Bits bits[kCopiesInFlight];
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) {
        sources[i] = first + i * teams < count ? __ldg(problem.sources + first + i * teams) : -1;
      }
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) {
        bits[i] = sources[i] < 0 ? 0 : __ldg(values + uint64_t{size} * uint32_t(sources[i]));
      }
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) {
        if (first + i * teams < count) out[uint64_t{size} * (first + i * teams)] = bits[i];
      }
    }
  }
}

/// `team` neighbouring threads own an element of out, and share the columns of left and right.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) outer_blocks_kernel(OuterProblem problem, int team) {
  const Bsr& matrix = problem.matrix;
  const int32_t size = matrix.block_rows * matrix.block_cols;
  const int64_t stored = int64_t{matrix.offsets[matrix.grid_rows]} * size;
  const int64_t elements = problem.out_room * size;
  const int teams = kThreads / team;
  const int member = threadIdx.x % team;
  for (int64_t base = int64_t{blockIdx.x} * teams; base < elements; base += gridDim.x * teams) {
    const int64_t i = base + threadIdx.x / team;
    Sum<T> sum = 0;
    if (i < stored) {
      const auto [block, element] = divide(i, size);
      const auto [r, c] = divide<int32_t>(element, matrix.block_cols);
      const T* left = static_cast<const T*>(problem.left) +
                      (problem.rows[block] * matrix.block_rows + r) * problem.width;
      const T* right = static_cast<const T*>(problem.right) +
                       (matrix.columns[block] * matrix.block_cols + c) * problem.width;
#pragma unroll 1
      for (int64_t j = member; j < problem.width; j += team) {
        sum += static_cast<Sum<T>>(left[j]) * static_cast<Sum<T>>(right[j]);
      }
    }
    sum = sum_over_team(sum, team);
    if (i < elements && member == 0) {
      static_cast<T*>(problem.out)[i] = static_cast<T>(problem.negates ? -sum : sum);
    }
  }
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) scatter_blocks_kernel(Bsr matrix, Bits* out) {
  const int32_t size = matrix.block_rows * matrix.block_cols;
  const int64_t elements = int64_t{matrix.offsets[matrix.grid_rows]} * size;
  for (int64_t i = global_thread(); i < elements; i += grid_threads()) {
    const auto [block, element] = divide(i, size);
    const auto [r, c] = divide<int32_t>(element, matrix.block_cols);
    const int64_t row = lower_bound<int32_t>(matrix.offsets + 1, 0, matrix.grid_rows, block + 1);
    const int64_t line = row * matrix.block_rows + r;
    out[(line * matrix.grid_cols + matrix.columns[block]) * matrix.block_cols + c] =
        static_cast<const Bits*>(matrix.values)[i];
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

void copy_blocks(const GatherProblem& problem, bool transposes, const Queue& queue) {
  const int64_t teams = kThreads / smaller(problem.block_rows * problem.block_cols, kThreads);
  const int64_t tiles = ceil_div(problem.blocks.most, teams * kCopiesInFlight);
  visit_size(size_of(problem.dtype), [&]<class Bits>(Bits) {
    launch(copy_blocks_kernel<Bits>, looping_grid(tiles * kThreads, queue), queue.stream, problem,
           transposes);
  });
}

void outer_blocks(const OuterProblem& problem, const Queue& queue) {
  const int team = team_for(problem.width / 2);
  const int64_t elements = problem.out_room * problem.matrix.block_rows * problem.matrix.block_cols;
  visit(FloatTypes{}, problem.matrix.dtype, [&]<class T>(T) {
    launch(outer_blocks_kernel<T>, looping_grid(elements * team, queue), queue.stream, problem,
           team);
  });
}

void to_dense(const Bsr& matrix, void* out, const Queue& queue) {
  const int64_t size = matrix.block_rows * matrix.block_cols;
  clear(out, matrix.grid_rows * matrix.grid_cols * size * size_of(matrix.dtype), queue.stream);
  visit_size(size_of(matrix.dtype), [&]<class Bits>(Bits) {
    launch(scatter_blocks_kernel<Bits>, looping_grid(matrix.room * size, queue), queue.stream,
           matrix, static_cast<Bits*>(out));
  });
}

}  // namespace rabbet::detail::gpu
