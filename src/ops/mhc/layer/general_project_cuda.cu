// The projection for any number of streams, width and dtype. A token's streams are one flat row.
//
// With many streams the weight has too many rows to stay in registers, so here the sums do. A block
// takes 256 tokens through a slice of the columns, a step of 128 bytes at a time. Each warp copies
// its own 32 tokens into shared memory, two steps ahead. The weight goes there through registers,
// one step ahead, and is converted on the way.
#include "cuda/overlap.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/mhc/layer/mma.cuh"

namespace rabbet::detail::gpu {
namespace {

using Plan = MhcForwardPlan;

constexpr int kThreads = Plan::kGeneralTokens;
constexpr int kStepPieces = Plan::kGeneralStepBytes / kPieceBytes;
constexpr int kStages = 2;
// A product's tile of sums has 16 rows of the weight and 8 tokens.
constexpr int kWeightTiles = kMostMixRows / 16;
constexpr int kTokenTiles = kWarpSize / 8;

template <class Stored>
constexpr int kStep = Plan::kGeneralStepBytes / sizeof(Stored);

/// The padding keeps the rows that are read together in different banks.
template <class Stored>
struct Tiles {
  uint4 x[kStages][Plan::kGeneralTokens][kStepPieces + 1];
  Compute<Stored> weight[kMostMixRows][kStep<Stored> + 4];
};
static_assert(sizeof(Tiles<Float16>) <= 99 * 1024, "the most that sm_86 gives a block");

/// A thread's part of one step of the weight. It holds the bits as they were loaded, since to
/// convert them it would have to wait for them.
template <class Stored>
class WeightInFlight {
 public:
  __device__ explicit WeightInFlight(const MhcPreProblem& problem) : problem_(problem) {}

  __device__ void load(int64_t first_column) {
    const int64_t length = problem_.gates.shape.length();
    const int64_t column = first_column + own_column();
    const int rows = column < length ? problem_.gates.gating.rows : 0;
    visit_weight<Stored>(problem_.weight.dtype, [&]<class Weight>(Weight) {
      const auto* from =
          static_cast<const BitsOf<Weight>*>(problem_.weight.data) + own_row() * length + column;
      for_each_value([&](int i) {
        bits_[i] = i * kRowsAtOnce < rows - own_row() ? *from : 0;
        from += kRowsAtOnce * length;
      });
    });
  }

  __device__ void store(Tiles<Stored>& tiles) const {
    visit_weight<Stored>(problem_.weight.dtype, [&]<class Weight>(Weight) {
      for_each_value([&](int i) {
        const auto value = static_cast<T>(bit_cast<Weight>(static_cast<BitsOf<Weight>>(bits_[i])));
        tiles.weight[i * kRowsAtOnce + own_row()][own_column()] = rounded_factor<Stored>(value);
      });
    });
  }

 private:
  using T = Compute<Stored>;
  template <class Value>
  using BitsOf = std::conditional_t<sizeof(Value) == 2, uint16_t,
                                    std::conditional_t<sizeof(Value) == 4, uint32_t, uint64_t>>;
  static constexpr int kRowsAtOnce = kThreads / kStep<Stored>;
  static constexpr int kValues = kMostMixRows / kRowsAtOnce;

  __device__ static int own_row() { return threadIdx.x / kStep<Stored>; }
  __device__ static int own_column() { return threadIdx.x % kStep<Stored>; }

  /// Leaves out the tiles of rows that the weight does not have.
  template <class Visit>
  __device__ __forceinline__ void for_each_value(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (i * kRowsAtOnce % 16 == 0 && i * kRowsAtOnce >= problem_.gates.gating.rows) break;
      visit(i);
    }
  }

  const MhcPreProblem& problem_;
  BitsOf<T> bits_[kValues] = {};
};

/// A warp's sums for its 32 tokens, with g and q as in multiply_tiles.
template <class Stored>
class WarpSums {
 public:
  /// Takes one step of the tokens into registers. `own` is column q of token g.
  __device__ void read(const Stored* own) {
    constexpr int kTilePitch = 8 * (kStepPieces + 1) * kPieceValues<Stored>;
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      T squares = 0;
#pragma unroll
      for (int i = 0; i < 2 * kProducts; ++i) {
        const auto value = static_cast<T>(own[t * kTilePitch + 4 * i]);
        squares = multiply_add(value, value, squares);
        x_[t][i / 2][i % 2] = Factor::exact(value);
      }
      squares_[t] += squares;
    }
  }

  /// Tensor cores truncate as they add, except in float64. So each step starts from zero, and joins
  /// the long sum with a rounded addition.
  __device__ void multiply(const Tiles<Stored>& tiles, int rows) {
#pragma unroll
    for (int r = 0; r < kWeightTiles; ++r) {
      if (16 * r >= rows) break;
      T step_sums[kTokenTiles][4] = {};
      auto& sums = kTruncates ? step_sums : sums_[r];
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        Factor a[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          a[k] = Factor::exact(tiles.weight[16 * r + k % 2 * 8 + g()][8 * i + k / 2 * 4 + q()]);
        }
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) multiply_tiles(sums[t], a, x_[t][i]);
      }
      if constexpr (kTruncates) {
#pragma unroll
        for (int k = 0; k < 4 * kTokenTiles; ++k) sums_[r][k / 4][k % 4] += step_sums[k / 4][k % 4];
      }
    }
  }

  __device__ void store(Compute<Stored>* shares, int tokens, int rows) const {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int token = 8 * t + 2 * q() + k;
        T* to = shares + (token * (rows + 1) + g());
        const int rows_left = token < tokens ? rows - g() : 0;
#pragma unroll
        for (int r = 0; r < 2 * kWeightTiles; ++r) {
          if (8 * r < rows_left) to[8 * r] = sums_[r / 2][t][r % 2 * 2 + k];
        }
      }
      const T squares = sum_over_team(squares_[t], 4);
      if (q() == 0 && 8 * t + g() < tokens) shares[(8 * t + g()) * (rows + 1) + rows] = squares;
    }
  }

  __device__ static int g() { return threadIdx.x % kWarpSize / 4; }
  __device__ static int q() { return threadIdx.x % 4; }

 private:
  using T = Compute<Stored>;
  using Factor = FactorFor<Stored>;
  static constexpr bool kTruncates = std::is_same_v<T, float>;
  static constexpr int kProducts = kStep<Stored> / 8;

  Factor x_[kTokenTiles][kProducts][2];
  T sums_[kWeightTiles][kTokenTiles][4] = {};
  T squares_[kTokenTiles] = {};
};

template <class Stored>
__global__ void __launch_bounds__(kThreads, 1)
    general_project_kernel(const __grid_constant__ MhcPreProblem problem) {
  extern __shared__ __align__(128) char shared[];
  auto& tiles = *reinterpret_cast<Tiles<Stored>*>(shared);
  const MhcShape& shape = problem.gates.shape;
  const int rows = problem.gates.gating.rows;
  const int64_t length = shape.length();
  const int slices = problem.plan.slices;
  const int slice = blockIdx.x % slices;
  const int lane = threadIdx.x % kWarpSize;
  const int warp_token = threadIdx.x - lane;
  const int64_t first_token = int64_t{blockIdx.x / slices} * Plan::kGeneralTokens + warp_token;
  const int tokens = smaller(shape.tokens - first_token, kWarpSize);
  // The slices take turns at the steps, so that blocks which run together read neighbouring bytes.
  const int64_t first_column = slice * kStep<Stored>;
  const int stride = slices * kStep<Stored>;

  const auto fetch = [&](int64_t column, int stage) {
    if (column < length && tokens > 0) {
      const int count = smaller(length - column, kStep<Stored>);
      const auto step_of = [&](int token) {
        return Stretch<Stored>{(first_token + token) * length + column, token < tokens ? count : 0,
                               shape.tokens * length};
      };
      auto* own = tiles.x[stage] + warp_token;
      if (step_of(tokens - 1).ends_array()) {
#pragma unroll 1
        for (int i = 0; i <= kStepPieces; ++i)
          step_of(lane).template fetch<true>(own[lane], problem.x, i);
      } else {
#pragma unroll 4
        for (int i = 0; i < kStepPieces; ++i) {
          const int token = i * kWarpSize / kStepPieces + lane / kStepPieces;
          step_of(token).template fetch<false>(own[token], problem.x, lane % kStepPieces);
        }
        step_of(lane).template fetch<false>(own[lane], problem.x, kStepPieces);
      }
    }
    __pipeline_commit();
  };

  follow_previous_kernel();
  WeightInFlight<Stored> weight(problem);
  weight.load(first_column);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) fetch(first_column + stage * stride, stage);

  WarpSums<Stored> sums;
  // Tokens that are a multiple of eight apart have the same shift, at every step.
  const int own_value = Stretch<Stored>::shift_at(sums.g() * length) + sums.q();
  int stage = 0;
  for (int64_t column = first_column; column < length; column += stride) {
    __syncthreads();
    weight.store(tiles);
    __pipeline_wait_prior(kStages - 1);
    __syncthreads();
    weight.load(column + stride);
    if (tokens <= 0) continue;
    sums.read(reinterpret_cast<const Stored*>(tiles.x[stage][warp_token + sums.g()]) + own_value);
    __syncwarp();
    fetch(column + kStages * stride, stage);
    stage = (stage + 1) % kStages;
    sums.multiply(tiles, rows);
  }
  auto* shares = static_cast<Compute<Stored>*>(problem.gates.mixes.data);
  sums.store(shares + (slice * shape.tokens + first_token) * (rows + 1), tokens, rows);
}

}  // namespace

void project_in_general(const MhcPreProblem& problem, const Queue& queue) {
  visit_float(problem.gates.shape.dtype, [&]<class Stored>(Stored) {
    allow_all_shared_memory<general_project_kernel<Stored>>(queue.caps);
    const Grid grid{problem.plan.slices * problem.plan.groups, kThreads, sizeof(Tiles<Stored>)};
    launch(general_project_kernel<Stored>, starting_early(grid, queue), queue.stream, problem);
  });
}

}  // namespace rabbet::detail::gpu
