// The projection of few streams in whole pieces, with the update before it and the sum after it.
//
// A block owns a slice of the columns of every stream, 64 bytes of each for a warp, and holds that
// part of the weight in registers. Tiles of 16 tokens pass through a ring in shared memory:
//
//   fetch     kTilesAhead tiles ahead. A thread owns one piece of each stream of two tokens.
//   update    For post_pre: it replaces its pieces with the new streams, and stores them.
//   project   A warp multiplies its columns of all 16 tokens. The block adds up its warps, and
//             stores its share of each token's sums for the gates kernel.
//   collapse  For post_pre, if the plan says so: the blocks of a group pass each other their shares
//             of pre's rows (exchange.cuh). One tile later those have arrived, and a thread folds
//             its pieces, which are still in the ring, into u.
//
// With that last step the streams cross the memory bus once in each direction.
#include "cuda/overlap.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/mhc/layer/exchange.cuh"
#include "ops/mhc/layer/mma.cuh"

namespace rabbet::detail::gpu {
namespace {

using Plan = MhcForwardPlan;

constexpr int kSums = kMmaRows + 1;  // The last is the sum of squares.
constexpr int kUpdateFactors = kFewStreams * (kFewStreams + 1);

/// The sizes of what lies in shared memory: first the ring of tiles, and then each warp's sums.
struct Layout {
  int row_bytes;
  int token_bytes;
  int stage_bytes;
  int stages;
  int total_bytes;

  RABBET_HOST_DEVICE Layout(const Plan& plan, bool updates)
      : row_bytes(plan.warps * kWarpPieces * kPieceBytes),
        // Eight lanes read 64 bytes from each of two tokens, which must be in different banks.
        token_bytes((kFewStreams + updates) * row_bytes + 64),
        stage_bytes(kTileTokens * (token_bytes + updates * kUpdateFactors * 4)),
        stages(Plan::kTilesAhead + plan.exchanges),
        total_bytes(stages * stage_bytes + plan.warps * kTileTokens * kSums * 4) {}
};

/// A warp's columns of the weight. With g and q as in multiply_tiles, a lane has piece q of rows g,
/// g + 8 and g + 16. A sum may take the columns in any order, so two neighbours in a piece stand
/// for the tile's columns q and q + 4.
template <class Stored>
class Projector {
 public:
  __device__ Projector(const MhcPreProblem& problem, int64_t column) {
    const MhcShape& shape = problem.gates.shape;
    const auto load = [&]<class Weight>(Weight) {
      using Quad = Run<Weight, 4>;
      Quad quads[kFewStreams][kRowTiles][kValues / 4] = {};
      for_each_part([&](int j, int r, int i) {
        const int row = r * 8 + threadIdx.x % kWarpSize / 4;
        if (i % 4 != 0 || j >= shape.n || row >= problem.gates.gating.rows) return;
        if (column >= shape.width) return;
        quads[j][r][i / 4] = Quad::at(static_cast<const Weight*>(problem.weight.data) +
                                      (row * shape.n + j) * shape.width + column + i);
      });
      for_each_part([&](int j, int r, int i) {
        weight_[j][r][i / 2][i % 2] = Tf32<Stored>::nearest(quads[j][r][i / 4][i % 4]);
      });
    };
    visit_weight<Stored>(problem.weight.dtype, load);
  }

  /// `pieces` is this lane's piece of stream 0 of token g. Writes the warp's (16, kSums) sums.
  __device__ void project(const char* pieces, const Layout& layout, float* out) const {
    using Factor = Tf32<Stored>;
    // Two sets of sums, so that twice as many products can be under way.
    float sums[2][kRowTiles][4] = {};
    float squares[2][2] = {};
#pragma unroll
    for (int j = 0; j < kFewStreams; ++j) {
      const auto upper = Run<Stored>::at(pieces + j * layout.row_bytes);
      const auto lower =
          Run<Stored>::at(pieces + j * layout.row_bytes + kHalfTile * layout.token_bytes);
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const float values[] = {upper[i], lower[i], upper[i + 1], lower[i + 1]};
        Factor a[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          a[k] = Factor::exact(values[k]);
          squares[k % 2][k / 2] = fmaf(values[k], values[k], squares[k % 2][k / 2]);
        }
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          multiply_tiles(sums[i / 2 % 2][r], a, weight_[j][r][i / 2]);
        }
      }
    }

    const int q = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* token = out + (threadIdx.x % kWarpSize / 4 + half * kHalfTile) * kSums;
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int at = 2 * half + i % 2;
        token[i / 2 * 8 + 2 * q + i % 2] = sums[0][i / 2][at] + sums[1][i / 2][at];
      }
      float square = squares[half][0] + squares[half][1];
      square += __shfl_xor_sync(kAllLanes, square, 1);
      square += __shfl_xor_sync(kAllLanes, square, 2);
      if (q == 0) token[kMmaRows] = square;
    }
  }

 private:
  static constexpr int kValues = kPieceValues<Stored>;

  template <class Visit>
  __device__ __forceinline__ static void for_each_part(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kFewStreams * kRowTiles * kValues; ++i) {
      visit(i / kValues / kRowTiles, i / kValues % kRowTiles, i % kValues);
    }
  }

  Tf32<Stored> weight_[kFewStreams][kRowTiles][kValues / 2][2];
};

/// One piece of each stream of a token, and the steps that the thread which owns them takes.
template <class Stored, bool kUpdates>
struct OwnPieces {
  using Piece = Run<Stored>;
  const MhcPreProblem& problem;
  int64_t token;
  int64_t column;
  char* pieces;    ///< The streams and then f, row_bytes apart.
  float* factors;  ///< The token's columns of mix, each followed by its post.
  int row_bytes;

  __device__ const MhcShape& shape() const { return problem.gates.shape; }
  __device__ bool inside() const { return token < shape().tokens && column < shape().width; }
  __device__ int64_t in_streams(int j) const {
    return (token * shape().n + j) * shape().width + column;
  }
  __device__ int64_t in_one_stream() const { return token * shape().width + column; }

  __device__ void fetch() const {
    const int n = shape().n;
    const MhcUpdate& update = problem.update;
    const auto* x = static_cast<const Stored*>(kUpdates ? update.x : problem.x);
#pragma unroll
    for (int j = 0; j < kFewStreams; ++j) {
      fetch_or_zero<kPieceBytes>(pieces + j * row_bytes, x, in_streams(j), inside() && j < n);
    }
    if constexpr (kUpdates) {
      fetch_or_zero<kPieceBytes>(pieces + kFewStreams * row_bytes,
                                 static_cast<const Stored*>(update.f), in_one_stream(), inside());
      // The lanes that share a token share this work.
      const int lanes = row_bytes / kPieceBytes;
#pragma unroll 1
      for (int i = threadIdx.x & (lanes - 1); i < kUpdateFactors; i += lanes) {
        const int k = i / (kFewStreams + 1);
        const int j = i % (kFewStreams + 1);
        const bool of_post = j == kFewStreams;
        fetch_or_zero<4>(factors + i, static_cast<const float*>(of_post ? update.post : update.mix),
                         (of_post ? token : token * n + j) * n + k,
                         token < shape().tokens && k < n && (of_post || j < n));
      }
    }
  }

  __device__ void update() const {
    if (!inside()) return;
    Piece terms[kFewStreams + 1];
#pragma unroll
    for (int j = 0; j <= kFewStreams; ++j) terms[j] = Piece::at(pieces + j * row_bytes);
    const auto matrix =
        *reinterpret_cast<const Pack<float[kFewStreams + 1], kFewStreams>*>(factors);
#pragma unroll
    for (int k = 0; k < kFewStreams; ++k) {
      const Piece result = combine(matrix.values[k], terms);
      if (k >= shape().n) continue;
      result.store(pieces + k * row_bytes);
      result.store(static_cast<Stored*>(problem.update.out) + in_streams(k));
    }
  }

  __device__ void collapse(const float (&pre)[kFewStreams]) const {
    Piece streams[kFewStreams];
#pragma unroll
    for (int j = 0; j < kFewStreams; ++j) streams[j] = Piece::at(pieces + j * row_bytes);
    const Piece u = combine(pre, streams);
    if (inside()) u.store(static_cast<Stored*>(problem.u) + in_one_stream());
  }
};

template <class Stored, bool kUpdates>
__global__ void __launch_bounds__(Plan::kMostWarps* kWarpSize, 1)
    project_kernel(const __grid_constant__ MhcPreProblem problem,
                   const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) char shared[];
  const Plan& plan = problem.plan;
  const MhcShape& shape = problem.gates.shape;
  const Gating& gating = problem.gates.gating;
  const bool exchanges = kUpdates && plan.exchanges;
  const int slices = plan.slices;
  const int slice = blockIdx.x % slices;
  const int group = blockIdx.x / slices;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int row_pieces = plan.warps * kWarpPieces;
  const int own_piece = threadIdx.x % row_pieces;
  const int own_token = threadIdx.x / row_pieces;
  const int mma_piece = warp * kWarpPieces + lane % 4;
  const int64_t tiles = ceil_div(shape.tokens, kTileTokens);
  float* warp_sums = reinterpret_cast<float*>(shared + layout.stages * layout.stage_bytes);

  const auto column_of = [&](int piece) {
    return (int64_t{slice} * row_pieces + piece) * kPieceValues<Stored>;
  };
  const auto own = [&](int64_t tile, int stage, int half) {
    char* base = shared + stage * layout.stage_bytes;
    const int token = own_token + half * kHalfTile;
    return OwnPieces<Stored, kUpdates>{
        problem,
        tile * kTileTokens + token,
        column_of(own_piece),
        base + token * layout.token_bytes + own_piece * kPieceBytes,
        reinterpret_cast<float*>(base + kTileTokens * layout.token_bytes) + token * kUpdateFactors,
        layout.row_bytes};
  };
  const auto fetch = [&](int64_t tile, int stage) {
    if (tile < tiles) {
      own(tile, stage, 0).fetch();
      own(tile, stage, 1).fetch();
    }
    __pipeline_commit();
  };
  const auto block_sum = [&](int token, int row) {
    float sum = 0;
#pragma unroll
    for (int w = 0; w < Plan::kMostWarps; ++w) {
      if (w < plan.warps) sum += warp_sums[(w * kTileTokens + token) * kSums + row];
    }
    return sum;
  };

  follow_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < Plan::kTilesAhead; ++stage) fetch(group + stage * plan.groups, stage);
  const Projector<Stored> projector(problem, column_of(mma_piece));
  Exchange exchange(problem);
  int64_t first_left = tiles;  // The tile at which this warp gave up on the exchange.

  const auto next = [&](int stage) { return stage + 1 == layout.stages ? 0 : stage + 1; };
  int stage = 0;
  int oldest_stage = next(Plan::kTilesAhead - 1);
  for (int64_t tile = group, oldest = group - exchanges * plan.groups; oldest < tiles;
       tile += plan.groups, oldest += plan.groups) {
    const bool collapses = exchanges && oldest >= 0 && oldest < first_left;
    __pipeline_wait_prior(Plan::kTilesAhead - 1);
    if (collapses) exchange.ask(oldest);

    if (tile < tiles) {
      if constexpr (kUpdates) {
        __syncwarp();
        own(tile, stage, 0).update();
        own(tile, stage, 1).update();
      }
      __syncthreads();
      projector.project(shared + stage * layout.stage_bytes + lane / 4 * layout.token_bytes +
                            mma_piece * kPieceBytes,
                        layout, warp_sums + warp * kTileTokens * kSums);
      __syncthreads();

      // The last threads send, since they have fewer shares to store below.
      const int word = blockDim.x - 1 - threadIdx.x;
      if (exchanges && word < Exchange::kTileWords) {
        const int row = word % Plan::kExchangedFloats;
        exchange.send(tile, slice, word,
                      block_sum(word / Plan::kExchangedFloats, row < kFewStreams ? row : kMmaRows));
      }
      const int tokens = smaller(shape.tokens - tile * kTileTokens, kTileTokens);
      float* shares = static_cast<float*>(problem.gates.mixes.data) +
                      (slice * shape.tokens + tile * kTileTokens) * (gating.rows + 1);
      for (int i = threadIdx.x; i < tokens * kSums; i += blockDim.x) {
        const int token = i / kSums;
        const int row = i % kSums;
        if (row >= gating.rows && row != kMmaRows) continue;
        shares[token * (gating.rows + 1) + min(row, gating.rows)] = block_sum(token, row);
      }
    }

    if (collapses) {
      if (float pre[2][kFewStreams]; exchange.receive(oldest, pre)) {
        own(oldest, oldest_stage, 0).collapse(pre[0]);
        own(oldest, oldest_stage, 1).collapse(pre[1]);
      } else {
        first_left = oldest;
      }
    }
    fetch(tile + Plan::kTilesAhead * plan.groups, oldest_stage);
    stage = next(stage);
    oldest_stage = next(oldest_stage);
  }
  if (exchanges && lane == 0) problem.first_left[blockIdx.x * Plan::kMostWarps + warp] = first_left;
}

/// This many blocks of finish_kernel share what one block of project_kernel has left.
constexpr int kFinishers = 4;

/// Makes u for the tiles that project_kernel has left, with the bits that it would have given them.
/// There are none when the projection had the GPU to itself.
template <class Stored>
__global__ void __launch_bounds__(Plan::kMostWarps* kWarpSize, blocks_per_sm(kFinishers))
    finish_kernel(const __grid_constant__ MhcPreProblem problem) {
  const Plan& plan = problem.plan;
  const MhcShape& shape = problem.gates.shape;
  const int block = blockIdx.x / kFinishers;
  const int warp = threadIdx.x / kWarpSize;
  follow_previous_kernel();
  const int64_t tiles = ceil_div(shape.tokens, kTileTokens);
  const int64_t first_tile =
      problem.first_left[block * Plan::kMostWarps + warp] + blockIdx.x % kFinishers * plan.groups;
  if (first_tile >= tiles) return;

  const int64_t piece = block % plan.slices * kWarpSize + threadIdx.x % kWarpSize;
  const int64_t column = piece * kPieceValues<Stored>;
  Exchange exchange(problem);
  for (int64_t tile = first_tile; tile < tiles; tile += kFinishers * plan.groups) {
    float pre[2][kFewStreams];
    exchange.ask(tile);
    exchange.receive(tile, pre);  // Every share has been sent by now.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t token = tile * kTileTokens + half * kHalfTile + warp;
      if (token >= shape.tokens || column >= shape.width) continue;
      const Stored* x = static_cast<const Stored*>(problem.x) + token * shape.length() + column;
      Run<Stored> streams[kFewStreams] = {};
#pragma unroll
      for (int j = 0; j < kFewStreams; ++j) {
        if (j < shape.n) streams[j] = Run<Stored>::at(x + j * shape.width);
      }
      combine(pre[half], streams)
          .store(static_cast<Stored*>(problem.u) + token * shape.width + column);
    }
  }
}

template <class Stored, bool kUpdates>
void launch_projection(const MhcPreProblem& problem, const Queue& queue) {
  const Plan& plan = problem.plan;
  const Layout layout(plan, kUpdates);
  allow_all_shared_memory<project_kernel<Stored, kUpdates>>(queue.caps);
  const Grid grid{plan.slices * plan.groups, plan.warps * kWarpSize, layout.total_bytes};
  if (!plan.exchanges) {
    return launch(project_kernel<Stored, kUpdates>, starting_early(grid, queue), queue.stream,
                  problem, layout);
  }
  static_assert(Exchange::kAbsent == 0x01010101U * 0xff);
  check_cuda(cudaMemsetAsync(problem.exchange, 0xff, plan.exchange_words * sizeof(uint32_t),
                             static_cast<cudaStream_t>(queue.stream)),
             "fill memory");
  launch(project_kernel<Stored, kUpdates>, grid, queue.stream, problem, layout);
  launch(finish_kernel<Stored>, starting_early({kFinishers * grid.blocks, grid.threads}, queue),
         queue.stream, problem);
}

}  // namespace

void project_few_streams(const MhcPreProblem& problem, const Queue& queue) {
  visit(SummedIn<float>{}, problem.gates.shape.dtype, [&]<class Stored>(Stored) {
    (problem.updates ? launch_projection<Stored, true> : launch_projection<Stored, false>)(problem,
                                                                                           queue);
  });
}

}  // namespace rabbet::detail::gpu
