// Labelling items and copying blocks on the GPU.
#include "ops/sparse/segments.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kCopiesInFlight = 8;

__global__ void __launch_bounds__(kThreads, 8)
    label_kernel(Segments segments, const int32_t* places, int32_t* labels) {
  int32_t found[kItems];
  find_segments(segments, found);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (found[i] >= 0) labels[places == nullptr ? item(i) : places[item(i)]] = found[i];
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

}  // namespace

void label_items(const Segments& segments, int32_t* labels, const Queue& queue) {
  launch(label_kernel, grid_for(segments.room), queue.stream, segments, nullptr, labels);
}

void label_places(const Segments& segments, const int32_t* places, int32_t* labels, int64_t size,
                  const Queue& queue) {
  check_cuda(
      cudaMemsetAsync(labels, -1, size * sizeof(int32_t), static_cast<cudaStream_t>(queue.stream)),
      "fill memory");
  launch(label_kernel, grid_for(segments.room), queue.stream, segments, places, labels);
}

void copy_blocks(const GatherProblem& problem, bool transposes, const Queue& queue) {
  const int64_t teams = kThreads / smaller(problem.block_rows * problem.block_cols, kThreads);
  const int64_t tiles = ceil_div(problem.blocks.most, teams * kCopiesInFlight);
  visit_size(size_of(problem.dtype), [&]<class Bits>(Bits) {
    launch(copy_blocks_kernel<Bits>, looping_grid(tiles * kThreads, queue), queue.stream, problem,
           transposes);
  });
}

}  // namespace rabbet::detail::gpu
