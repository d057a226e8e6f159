// Sinkhorn on the GPU, with each matrix in a team's registers from its one load to its one store.
// The kernel that makes the gates is here too, since its last step is Sinkhorn.
#include "core/dtypes.h"
#include "cuda/overlap.cuh"
#include "ops/mhc/sinkhorn/gates.h"
#include "ops/mhc/sinkhorn/team.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 128;

/// For matrices that fill a thread's tile and can be moved in wide accesses.
template <class Stored, int kTile>
__global__ void __launch_bounds__(kThreads)
    sinkhorn_whole_kernel(const Pack<Stored, kTile * kTile>* logits,
                          Pack<Stored, kTile * kTile>* out, int64_t count, int iters,
                          Compute<Stored> eps, Compute<Stored> floor) {
  using T = Compute<Stored>;
  const int64_t matrix = global_thread();
  follow_previous_kernel();
  if (matrix >= count) return;
  auto pack = logits[matrix];
  T p[kTile][kTile];
#pragma unroll
  for (int i = 0; i < kTile * kTile; ++i) p[i / kTile][i % kTile] = static_cast<T>(pack.values[i]);
  sinkhorn_tile(p, iters, eps, MatrixTeam<T, kTile, 1, kThreads>{kTile, kTile, floor});
#pragma unroll
  for (int i = 0; i < kTile * kTile; ++i) {
    pack.values[i] = static_cast<Stored>(p[i / kTile][i % kTile]);
  }
  out[matrix] = pack;
}

template <class Stored, int kTile, int kSide>
__global__ void __launch_bounds__(kThreads) sinkhorn_kernel(SinkhornProblem problem) {
  using T = Compute<Stored>;
  using Team = MatrixTeam<T, kTile, kSide, kThreads>;
  const int n = problem.n;
  const int64_t matrix = global_thread() / Team::kSize;
  const auto team = Team::of(matrix < problem.count, n, problem.floor);
  follow_previous_kernel();
  T p[kTile][kTile];
  team.load(p, static_cast<const Stored*>(problem.logits) + matrix * n * n, n, -INFINITY);
  sinkhorn_tile(p, problem.iters, static_cast<T>(problem.eps), team);
  team.store(p, static_cast<Stored*>(problem.out) + matrix * n * n, n);
}

template <class Stored, int kTile, int kSide>
void launch_teams(const SinkhornProblem& problem, const Queue& queue) {
  const Grid grid =
      starting_early({ceil_div(problem.count * kSide * kSide, kThreads), kThreads}, queue);
  if constexpr (kSide == 1) {
    using Matrix = Pack<Stored, kTile * kTile>;
    using T = Compute<Stored>;
    if (problem.n == kTile && is_aligned(problem.logits, alignof(Matrix)) &&
        is_aligned(problem.out, alignof(Matrix))) {
      return launch(sinkhorn_whole_kernel<Stored, kTile>, grid, queue.stream,
                    static_cast<const Matrix*>(problem.logits), static_cast<Matrix*>(problem.out),
                    problem.count, problem.iters, static_cast<T>(problem.eps),
                    static_cast<T>(problem.floor));
    }
  }
  launch(sinkhorn_kernel<Stored, kTile, kSide>, grid, queue.stream, problem);
}

constexpr int kGateThreads = 256;

template <int kSide>
constexpr int kMostGateTokens = kThreads / (kSide * kSide);

/// Loads many shares before it adds any, since with few tokens the time is all latency.
template <class T>
__device__ __forceinline__ T sum_shares(const T* shares, int64_t slices, int64_t stride) {
  constexpr int kAtOnce = 128 / sizeof(T);
  T sum = 0;
  for (int64_t left = slices; left > 0; left -= kAtOnce) {
    const int count = smaller(left, kAtOnce);
    T values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, shares += stride) values[i] = i < count ? *shares : 0;
#pragma unroll
    for (const T value : values) sum += value;
  }
  return sum;
}

/// A block takes `block_tokens` tokens. First each thread takes a mix, and then each team the
/// matrix of a token.
template <class T, int kSide>
__global__ void __launch_bounds__(kGateThreads, 2)
    gates_kernel(const __grid_constant__ GatesProblem problem, int block_tokens) {
  using Team = MatrixTeam<T, 4, kSide, kGateThreads>;
  constexpr int kMostRows = mix_rows(4 * kSide);
  __shared__ T values[kMostGateTokens<kSide> * (kMostRows + 1)];
  __shared__ RowAffine<T> affines[kMostRows];
  const Gating& gating = problem.gating;
  const int n = gating.n;
  const int rows = gating.rows;
  const int pitch = rows + 1;
  const int64_t first = int64_t{blockIdx.x} * block_tokens;
  const int tokens = smaller(problem.shape.tokens - first, block_tokens);

  follow_previous_kernel();
  if (const int row = kGateThreads - 1 - threadIdx.x; row < rows) {
    affines[row] = RowAffine<T>::of(gating, row);
  }
  if (problem.from_shares) {
    const T* shares = static_cast<const T*>(problem.mixes.data) + first * pitch;
    for (int i = threadIdx.x; i < tokens * pitch; i += kGateThreads) {
      values[i] = sum_shares(shares + i, problem.slices, problem.shape.tokens * pitch);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * rows; i += kGateThreads) {
    const int token = i / rows;
    const int row = i % rows;
    T* own = values + token * pitch;
    const bool shared = problem.from_shares;
    const T sum = shared ? own[row] : element<T>(problem.mixes, first * rows + i);
    const T factor = shared ? norm_factor(own[rows], problem.shape.length(), gating.norm_eps) : 1;
    own[row] = open_gate(problem, first + token, row, sum, factor, affines[row]);
  }
  __syncthreads();

  const int token = threadIdx.x / Team::kSize;
  if (gating.is_head() || threadIdx.x / kWarpSize * kWarpSize >= tokens * Team::kSize) return;
  const auto team = Team::of(token < tokens, n, gating.eps);
  T p[4][4];
  team.load(p, values + token * pitch + 2 * n, n, -INFINITY);
  sinkhorn_tile(p, gating.iters, static_cast<T>(gating.eps), team);
  team.store(p, static_cast<T*>(problem.mix) + (first + token) * n * n, n);
}

template <class T, int kSide>
void launch_gates(const GatesProblem& problem, const Queue& queue) {
  const int64_t tokens = problem.shape.tokens;
  const int block_tokens =
      smaller(ceil_div(tokens, 2 * queue.caps.sm_count), kMostGateTokens<kSide>);
  launch(gates_kernel<T, kSide>,
         starting_early({ceil_div(tokens, block_tokens), kGateThreads}, queue), queue.stream,
         problem, block_tokens);
}

}  // namespace

void sinkhorn(const SinkhornProblem& problem, const Queue& queue) {
  visit_float(problem.dtype, [&]<class Stored>(Stored) {
    if (problem.n <= 2) return launch_teams<Stored, 2, 1>(problem, queue);
    if (problem.n <= 4) return launch_teams<Stored, 4, 1>(problem, queue);
    if (problem.n <= 8) return launch_teams<Stored, 4, 2>(problem, queue);
    if (problem.n <= 16) return launch_teams<Stored, 4, 4>(problem, queue);
    if (problem.n <= 32) return launch_teams<Stored, 8, 4>(problem, queue);
    launch_teams<Stored, 8, 8>(problem, queue);
  });
}

void mhc_gates(const GatesProblem& problem, const Queue& queue) {
  if (problem.shape.tokens == 0) return;
  visit<float, double>(problem.shape.sum_dtype(), [&]<class T>(T) {
    (problem.gating.n <= 4 ? launch_gates<T, 1> : launch_gates<T, 2>)(problem, queue);
  });
}

}  // namespace rabbet::detail::gpu
