// The gradients of Sinkhorn and of the gates on the GPU. A team runs the rounds again, leaves their
// divisors in shared memory, and undoes them.
#include "ops/mhc/sinkhorn/gates.h"
#include "ops/mhc/sinkhorn/team.cuh"
#include "ops/mhc/sums.cuh"

namespace rabbet::detail::gpu {
namespace {

/// A block has as many threads as have room for their divisors in 40 KiB of shared memory.
template <int kSide>
constexpr int kThreads = kSide == 1 ? 32 : larger(64, kSide* kSide);

template <class T, int kTile, int kSide>
using Team = MatrixTeam<T, kTile, kSide, kThreads<kSide>>;

/// The threads along a row or column have the same divisor, and the first keeps it.
template <class T, int kTile, int kSide>
struct Divisors {
  using Members = Team<T, kTile, kSide>;
  T rows[kRoundsKept<T>][kTile][kThreads<kSide> / kSide];
  T columns[kRoundsKept<T>][kTile][kThreads<kSide> / kSide];

  __device__ static int column_place() {
    return threadIdx.x / Members::kSize * kSide + Members::column();
  }
  __device__ void keep_row(int slot, int r, T value) {
    if (Members::column() == 0) rows[slot][r][threadIdx.x / kSide] = value;
  }
  __device__ void keep_column(int slot, int c, T value) {
    if (Members::row() == 0) columns[slot][c][column_place()] = value;
  }
  __device__ T row(int slot, int r) const { return rows[slot][r][threadIdx.x / kSide]; }
  __device__ T column(int slot, int c) const { return columns[slot][c][column_place()]; }
  __device__ static void sync() { __syncthreads(); }
};

/// The padding puts the same entry of neighbouring tiles in different banks.
template <class T, int kTile>
struct PaddedTile {
  T values[kTile][kTile];
  T padding;
};

template <class T, int kTile, int kSide>
__global__ void __launch_bounds__(kThreads<kSide>, 1)
    sinkhorn_backward_kernel(const __grid_constant__ SinkhornProblem problem,
                             const void* grad_out) {
  __shared__ Divisors<T, kTile, kSide> divisors;
  const int n = problem.n;
  const int64_t matrix = global_thread() / (kSide * kSide);
  const auto team = Team<T, kTile, kSide>::of(matrix < problem.count, n, problem.floor);
  // The rounds need two tiles. Beside large ones there are no registers for the logits, which are
  // read only before the rounds and after them.
  constexpr bool kLarge = kTile > 4;
  __shared__ PaddedTile<T, kTile> parked[kLarge ? kThreads<kSide> : 1];
  T held[kTile][kTile] = {};
  auto& logits = kLarge ? parked[threadIdx.x].values : held;
  T grad[kTile][kTile] = {};
  visit_on_device(SummedIn<T>{}, problem.dtype, [&]<class Stored>(Stored) {
    team.load(logits, static_cast<const Stored*>(problem.logits) + matrix * n * n, n, -INFINITY);
    team.load(grad, static_cast<const Stored*>(grad_out) + matrix * n * n, n, 0);
  });
  sinkhorn_backward_tile(logits, grad, problem.iters, static_cast<T>(problem.eps), team, divisors);
  visit_on_device(SummedIn<T>{}, problem.dtype, [&]<class Stored>(Stored) {
    team.store(grad, static_cast<Stored*>(problem.out) + matrix * n * n, n);
  });
}

template <class T, int kTile, int kSide>
void launch_teams(const SinkhornProblem& problem, const void* grad_out, const Queue& queue) {
  launch(sinkhorn_backward_kernel<T, kTile, kSide>,
         {ceil_div(problem.count * kSide * kSide, kThreads<kSide>), kThreads<kSide>}, queue.stream,
         problem, grad_out);
}

/// A block takes one batch of tokens.
template <class T, int kSide>
__global__ void __launch_bounds__(kThreads<kSide>, 1)
    gates_backward_kernel(const __grid_constant__ GatesBackwardProblem problem) {
  constexpr int kTile = kFewStreams;
  constexpr int kBatch = gate_batch(kTile * kSide);
  constexpr int kMostRows = mix_rows(kTile * kSide);
  static_assert(kBatch * kSide * kSide == kThreads<kSide>);
  __shared__ Divisors<T, kTile, kSide> divisors;
  __shared__ T mixes[kBatch][kMostRows + 1];
  __shared__ T terms[kBatch][kMostRows + 3];
  __shared__ RowAffine<T> affines[kMostRows];
  const Gating& gating = problem.gating;
  const int n = gating.n;
  const int64_t first = int64_t{blockIdx.x} * kBatch;
  const int tokens = smaller(problem.shape.tokens - first, kBatch);
  const int own = threadIdx.x / (kSide * kSide);
  const int member = threadIdx.x % (kSide * kSide);

  for (int row = threadIdx.x; row < gating.rows; row += kThreads<kSide>) {
    affines[row] = RowAffine<T>::of(gating, row);
  }
  __syncthreads();
  for (int row = member; own < tokens && row < gating.rows; row += kSide * kSide) {
    const T mix = mixes[own][row] = mix_of<T>(problem, first + own, row);
    terms[own][row] = begin_gate_gradient(problem, first + own, row, mix, affines[row]);
  }
  __syncthreads();
  if (!gating.is_head()) {
    const auto team = Team<T, kTile, kSide>::of(own < tokens, n, gating.eps);
    T logits[kTile][kTile];
    T grad[kTile][kTile];
    team.load(logits, terms[own] + 2 * n, n, -INFINITY);
    team.load(grad, static_cast<const T*>(problem.grad_mix) + (first + own) * n * n, n, 0);
    sinkhorn_backward_tile(logits, grad, gating.iters, static_cast<T>(gating.eps), team, divisors);
    team.store(grad, terms[own] + 2 * n, n);
  }
  __syncthreads();
  if (own < tokens && member == 0) {
    end_gate_gradients(problem, first + own, mixes[own], affines, terms[own]);
  }
  __syncthreads();
  for (int term = threadIdx.x; term < gating.terms(); term += kThreads<kSide>) {
    T sum = 0;
    for (int token = 0; token < tokens; ++token) sum += terms[token][term];
    static_cast<T*>(problem.batch_sums)[int64_t{term} * gridDim.x + blockIdx.x] = sum;
  }
}

template <class T>
__global__ void __launch_bounds__(kSummingThreads, 1)
    sum_batches_kernel(const __grid_constant__ GatesBackwardProblem problem) {
  const int64_t batches = gate_batches(problem.shape);
  const T* sums = static_cast<const T*>(problem.batch_sums) + blockIdx.x * batches;
  T sum[1] = {};
  for (int64_t batch = threadIdx.x; batch < batches; batch += kSummingThreads) {
    sum[0] += sums[batch];
  }
  const T total = sum_over_block(sum);
  if (threadIdx.x == 0) set_term_sum(problem, blockIdx.x, total);
}

}  // namespace

void sinkhorn_backward(const SinkhornProblem& problem, const void* grad_out, const Queue& queue) {
  const auto run = [&]<class T>(T) {
    if (problem.n <= 4) return launch_teams<T, 4, 1>(problem, grad_out, queue);
    if (problem.n <= 8) return launch_teams<T, 4, 2>(problem, grad_out, queue);
    if (problem.n <= 16) return launch_teams<T, 4, 4>(problem, grad_out, queue);
    // Larger tiles keep a team small, so that it exchanges less. In double they would not fit
    // a thread's registers.
    if constexpr (std::is_same_v<T, float>) {
      if (problem.n <= 24) return launch_teams<T, 6, 4>(problem, grad_out, queue);
      if (problem.n <= 32) return launch_teams<T, 8, 4>(problem, grad_out, queue);
      if (problem.n <= 48) return launch_teams<T, 6, 8>(problem, grad_out, queue);
      launch_teams<T, 8, 8>(problem, grad_out, queue);
    } else {
      if (problem.n <= 32) return launch_teams<T, 4, 8>(problem, grad_out, queue);
      launch_teams<T, 4, 16>(problem, grad_out, queue);
    }
  };
  problem.dtype == DType::kFloat64 ? run(double{}) : run(float{});
}

void mhc_gates_backward(const GatesBackwardProblem& problem, const Queue& queue) {
  const int64_t batches = gate_batches(problem.shape);
  visit<float, double>(problem.shape.sum_dtype(), [&]<class T>(T) {
    if (problem.gating.n <= kFewStreams) {
      launch(gates_backward_kernel<T, 1>, {batches, kThreads<1>}, queue.stream, problem);
    } else {
      launch(gates_backward_kernel<T, 2>, {batches, kThreads<2>}, queue.stream, problem);
    }
    launch(sum_batches_kernel<T>, {problem.gating.terms(), kSummingThreads}, queue.stream, problem);
  });
}

}  // namespace rabbet::detail::gpu
