// The gradients of x and of the weight for few streams in whole pieces, in one pass over x.
//
// A block owns 256 bytes of each stream's columns, and each of its 16 warps 64 bytes of one stream.
// A warp holds that part of the weight, and of the weight's gradient, in registers. Tiles of 16
// tokens pass through a ring in shared memory, and it multiplies their slopes by both:
//
//   grad_x      (tokens, columns)  =  slopes (tokens, rows) * weight (rows, columns)  + ...
//   grad_weight (columns, rows)   +=  x (columns, tokens) * slopes (tokens, rows)
#include "cuda/shared_memory.cuh"
#include "ops/mhc/layer/mma.cuh"
#include "ops/mhc/sinkhorn/gates.h"

namespace rabbet::detail::gpu {
namespace {

constexpr int kSlicePieces = MhcBackwardPlan::kSlicePieces;
constexpr int kStreamWarps = kSlicePieces / kWarpPieces;
constexpr int kThreads = kFewStreams * kStreamWarps * kWarpSize;
constexpr int kStages = 4;
constexpr MhcSlopes kSlopes = slopes_for(kFewStreams);

/// The padding keeps the tokens that are read together in different banks.
struct Stage {
  struct Token {
    uint4 streams[kFewStreams][kSlicePieces];
    uint4 grad_u[kSlicePieces];
    uint4 padding[kWarpPieces];
  } tokens[kTileTokens];
  float slopes[kTileTokens][kSlopes.size + 4];
};
static_assert(kStages * sizeof(Stage) <= 99 * 1024, "the most that sm_86 gives a block");

template <class Stored>
__device__ __forceinline__ void fetch_tile(Stage& stage, const MhcPreBackwardProblem& problem,
                                           int64_t first_token, int64_t first_column) {
  const MhcShape& shape = problem.gates.shape;
  const int piece = threadIdx.x % kSlicePieces;
  const int row = threadIdx.x / kSlicePieces;
  const int64_t column = first_column + piece * kPieceValues<Stored>;
  const int tokens = smaller(shape.tokens - first_token, kTileTokens);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = row / kFewStreams + half * kHalfTile;
    const int j = row % kFewStreams;
    fetch_or_zero<kPieceBytes>(&stage.tokens[token].streams[j][piece],
                               static_cast<const Stored*>(problem.x),
                               ((first_token + token) * shape.n + j) * shape.width + column,
                               token < tokens && j < shape.n && column < shape.width);
  }
  const int token = row % kTileTokens;
  if (row < kTileTokens) {
    fetch_or_zero<kPieceBytes>(
        &stage.tokens[token].grad_u[piece], static_cast<const Stored*>(problem.grad_u),
        (first_token + token) * shape.width + column, token < tokens && column < shape.width);
  } else if (piece * 4 < kSlopes.size) {
    fetch_or_zero<kPieceBytes>(&stage.slopes[token][piece * 4],
                               static_cast<const float*>(problem.gates.out.data),
                               (first_token + token) * kSlopes.size + piece * 4, token < tokens);
  }
}

template <class Stored>
__global__ void __launch_bounds__(kThreads, 1)
    project_backward_kernel(const __grid_constant__ MhcPreBackwardProblem problem) {
  using Factor = Tf32<Stored>;
  using Piece = Run<Stored>;
  constexpr int kValues = kPieceValues<Stored>;
  extern __shared__ __align__(128) char shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  const MhcShape& shape = problem.gates.shape;
  const int rows = problem.gates.gating.rows;
  const int slices = problem.plan.slices;
  const int group = blockIdx.x / slices;
  const int64_t step = problem.plan.groups * kTileTokens;
  const int64_t slice_column = int64_t{blockIdx.x % slices} * kSlicePieces * kValues;
  const int g = threadIdx.x % kWarpSize / 4;
  const int q = threadIdx.x % 4;
  const int j = threadIdx.x / kWarpSize / kStreamWarps;
  const int warp_piece = threadIdx.x / kWarpSize % kStreamWarps * kWarpPieces;
  const int64_t warp_column = slice_column + warp_piece * kValues;
  const auto has_piece = [&](int piece) {
    return j < shape.n && warp_column + piece * kValues < shape.width;
  };
  const int64_t origin = j * shape.width + warp_column;

  const auto fetch = [&](int64_t first_token, int stage) {
    if (first_token < shape.tokens) {
      fetch_tile<Stored>(stages[stage], problem, first_token, slice_column);
    }
    __pipeline_commit();
  };
#pragma unroll 1
  for (int stage = 0; stage + 1 < kStages; ++stage) {
    fetch(group * kTileTokens + stage * step, stage);
  }

  // Product i makes values 2i and 2i + 1 of each piece, so that lane (g, q) ends up with piece q.
  Factor weight[kValues / 2][kRowTiles][2];
  const auto load_weight = [&]<class Weight>(Weight) {
    const auto* from = static_cast<const Weight*>(problem.weight.data) + origin;
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
#pragma unroll
      for (int k = 0; k < 2 * kRowTiles; ++k) {
        const int row = 4 * k + q;
        const int64_t index = row * shape.length() + g / 2 * kValues + 2 * i + g % 2;
        weight[i][k / 2][k % 2] =
            Factor::nearest(row < rows && has_piece(g / 2) ? static_cast<float>(from[index]) : 0);
      }
    }
  };
  problem.weight.dtype == DType::kFloat32 ? load_weight(float{}) : load_weight(Stored{});

  float grad_weight[kValues / 4][kRowTiles][4] = {};
  int slot = 0;
  for (int64_t first = group * kTileTokens; first < shape.tokens; first += step) {
    const int64_t own = (first + g) * shape.length() + origin + q * kValues;
    const auto own_index = [&](int half) { return own + half * kHalfTile * shape.length(); };
    const auto owns = [&](int half) {
      return has_piece(q) && first + g + half * kHalfTile < shape.tokens;
    };
    Piece addends[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (problem.addend == nullptr || !owns(half)) continue;
      addends[half] = Piece::at(static_cast<const Stored*>(problem.addend) + own_index(half));
    }
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
    fetch(first + (kStages - 1) * step, (slot + kStages - 1) % kStages);
    const Stage& stage = stages[slot];
    slot = (slot + 1) % kStages;

    // Lane (g, q) takes the g-th half piece of tokens q and q + 4. Tensor cores truncate as they
    // add, so each product starts from zero and joins the long sum with a rounded addition.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = half * kHalfTile + q;
      const auto half_piece = [&](int from) {
        const uint4* pieces = &stage.tokens[from].streams[j][warp_piece];
        return Run<Stored, kValues / 2>::at(reinterpret_cast<const uint2*>(pieces) + g);
      };
      const auto near = half_piece(token);
      const auto far = half_piece(token + 4);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const Factor b[] = {Factor::nearest(stage.slopes[token][8 * r + g]),
                            Factor::nearest(stage.slopes[token + 4][8 * r + g])};
#pragma unroll
        for (int i = 0; i < kValues / 4; ++i) {
          const Factor a[] = {Factor::exact(near[2 * i]), Factor::exact(near[2 * i + 1]),
                              Factor::exact(far[2 * i]), Factor::exact(far[2 * i + 1])};
          float sums[4] = {};
          multiply_tiles(sums, a, b);
#pragma unroll
          for (int k = 0; k < 4; ++k) grad_weight[i][r][k] += sums[k];
        }
      }
    }

    float sums[kValues / 2][4] = {};
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      Factor a[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        a[k] = Factor::nearest(stage.slopes[g + k % 2 * kHalfTile][8 * r + q + k / 2 * 4]);
      }
#pragma unroll
      for (int i = 0; i < kValues / 2; ++i) multiply_tiles(sums[i], a, weight[i][r]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = g + half * kHalfTile;
      const Piece x = Piece::at(&stage.tokens[token].streams[j][warp_piece + q]);
      const Piece grad_u = Piece::at(&stage.tokens[token].grad_u[warp_piece + q]);
      const float pre = stage.slopes[token][kSlopes.pre + j];
      const float shrink = stage.slopes[token][kSlopes.shrink];
      const Piece rounded = Piece::of([&](int i) {
        const float projected = sums[i / 2][2 * half + i % 2];
        return fmaf(pre, grad_u[i], fmaf(shrink, x[i], projected));
      });
      const Piece result = rounded + addends[half];
      if (owns(half)) result.store(static_cast<Stored*>(problem.grad_x) + own_index(half));
    }
  }

  const auto store_sums = [&]<class Sum>(Sum) {
    auto* to = static_cast<Sum*>(problem.group_sums.data) + group * rows * shape.length() + origin;
#pragma unroll
    for (int k = 0; k < 2 * kRowTiles; ++k) {
      const int row = k / 2 * 8 + 2 * q + k % 2;
      if (row >= rows || !has_piece(g / 2)) continue;
      Run<Sum, kValues / 2>::of([&](int i) {
        return grad_weight[i / 2][k / 2][i % 2 * 2 + k % 2];
      }).store(to + row * shape.length() + g * (kValues / 2));
    }
  };
  problem.group_sums.dtype == DType::kFloat32 ? store_sums(float{}) : store_sums(Stored{});
}

}  // namespace

void project_few_streams_backward(const MhcPreBackwardProblem& problem, const Queue& queue) {
  visit(SummedIn<float>{}, problem.gates.shape.dtype, [&]<class Stored>(Stored) {
    allow_all_shared_memory<project_backward_kernel<Stored>>(queue.caps);
    launch(project_backward_kernel<Stored>,
           {problem.plan.slices * problem.plan.groups, kThreads, kStages * sizeof(Stage)},
           queue.stream, problem);
  });
}

}  // namespace rabbet::detail::gpu
