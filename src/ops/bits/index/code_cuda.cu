// Coding vectors on any GPU. A warp centers a row, a thread rotates one element of several rows,
// and a warp codes a row. With few rows, a block takes the place of each warp.
#include "cuda/scalar.cuh"
#include "ops/bits/index/math.h"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 128;
static_assert(kSumParts == kWarpSize);

/// A lane reads only the elements that it wrote, so the warp never has to wait for itself.
struct OneWarp {
  static constexpr int kSize = kWarpSize;
  static constexpr int kBlockThreads = kThreads;

  template <class Function>
  __device__ static void visit_float(DType dtype, const Function& function) {
    visit_on_device(TypeList<Float16, BFloat16, float, double>{}, dtype, function);
  }

  template <class Function>
  __device__ static void each(int count, const Function& function) {
#pragma unroll 4
    for (int i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) function(i);
  }

  template <class Function>
  __device__ static double sum(int count, const Function& function) {
    double part = 0;
    each(count, [&](int i) { part += function(i); });
    return sum_over_team(part, kWarpSize);
  }
};

/// For a few rows, whose passes over their elements would each take a warp many trips to memory.
/// The first warp still adds up the sums, since their order is fixed.
struct OneBlock : OneWarp {
  static constexpr int kSize = 512;
  static constexpr int kBlockThreads = kSize;

  template <class Function>
  __device__ static void each(int count, const Function& function) {
    for (int i = threadIdx.x; i < count; i += kSize) function(i);
    __syncthreads();
  }

  template <class Function>
  __device__ static double sum(int count, const Function& function) {
    __shared__ double shared;
    if (threadIdx.x < kWarpSize) {
      const double total = OneWarp::sum(count, function);
      if (threadIdx.x == 0) shared = total;
    }
    __syncthreads();
    const double total = shared;
    __syncthreads();
    return total;
  }
};

template <class Team, bool kRotated>
__global__ void __launch_bounds__(Team::kBlockThreads, kThreads * 4 / Team::kBlockThreads)
    row_kernel(const __grid_constant__ CodeProblem problem) {
  const int64_t row = global_thread() / Team::kSize;
  if (row >= problem.vectors.count) return;
  if constexpr (kRotated) {
    code_rotated(Team{}, problem, row);
  } else {
    center(Team{}, problem, row);
  }
}

/// The products are rounded before they are added, as on the CPU. A few rows wait for memory and
/// not for arithmetic, so they load more of the rotation at once.
template <int kRows, int kDepth>
__global__ void __launch_bounds__(kThreads, 4)
    rotate_kernel(const __grid_constant__ CodeProblem problem) {
  const int bits = problem.bits();
  const auto [group, column] = divide(global_thread(), bits);
  const int start = column / problem.width * problem.width;
  const float* matrix = problem.rotation + int64_t{start} * problem.width + (column - start);
  const int rows = smaller<int64_t>(problem.vectors.count - group * kRows, kRows);
  const float* residuals = problem.residuals + group * kRows * bits + start;
  float sums[kRows] = {};
#pragma unroll 1
  for (int first = 0; first < problem.width; first += kDepth) {
    float factors[kDepth];
#pragma unroll
    for (int t = 0; t < kDepth; ++t) factors[t] = matrix[(first + t) * problem.width];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto values = *reinterpret_cast<const Pack<float, kDepth>*>(
          residuals + smaller(i, rows - 1) * bits + first);
#pragma unroll
      for (int t = 0; t < kDepth; ++t) {
        sums[i] = __fadd_rn(sums[i], __fmul_rn(values.values[t], factors[t]));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i < rows) problem.rotated[(group * kRows + i) * bits + column] = sums[i];
  }
}

template <class Team, int kRows, int kDepth>
void code_by(const CodeProblem& problem, const Queue& queue) {
  const int64_t count = problem.vectors.count;
  const Grid rows{ceil_div(count * Team::kSize, Team::kBlockThreads), Team::kBlockThreads};
  launch(row_kernel<Team, false>, rows, queue.stream, problem);
  const int64_t blocks = ceil_div(count, kRows) * (problem.bits() / kThreads);
  launch(rotate_kernel<kRows, kDepth>, {blocks, kThreads}, queue.stream, problem);
  launch(row_kernel<Team, true>, rows, queue.stream, problem);
}

}  // namespace

void code_vectors(const CodeProblem& problem, const Queue& queue) {
  (problem.vectors.count <= 128 ? code_by<OneBlock, 1, 32> : code_by<OneWarp, 8, 8>)(problem,
                                                                                     queue);
}

}  // namespace rabbet::detail::gpu
