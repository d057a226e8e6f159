// The gradients of x and of the weight for any number of streams, width and dtype.
//
// A block owns 512 bytes of one stream's columns. Each warp holds its columns of the weight, and of
// the weight's gradient, in registers. Tiles of tokens pass through a ring in shared memory:
//
//   grad_x      (columns, tokens)  =  weight (columns, rows) * slopes (rows, tokens)  + ...
//   grad_weight (columns, rows)   +=  x (columns, tokens) * slopes (tokens, rows)
//
// grad_x replaces x in the ring, so that it can leave in whole pieces however a row is aligned.
#include "cuda/shared_memory.cuh"
#include "ops/mhc/layer/mma.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kSliceBytes = MhcBackwardPlan::kGeneralSliceBytes;
constexpr int kSlicePieces = kSliceBytes / kPieceBytes;
constexpr int kStages = 3;
/// These threads move a token of each tile into the ring, and the same one out again.
constexpr int kTokenThreads = 16;

/// A product takes 16 columns, and a slice of float64 has those for only four warps.
template <class Stored>
constexpr int kWarps = sizeof(Stored) == 8 ? 4 : 8;
template <class Stored>
constexpr int kTokens = kWarps<Stored> * kWarpSize / kTokenThreads;
template <class Stored>
constexpr int kColumns = kSliceBytes / sizeof(Stored);

/// The padding of the slopes keeps the tokens that are read together in different banks.
template <class Stored, int kStreams>
struct Stage {
  using Slices = uint4[kTokens<Stored>][kSlicePieces + 1];
  Slices x;
  Slices grad_u;
  Slices addend;
  Compute<Stored> slopes[kTokens<Stored>][slopes_for(kStreams).size + 4];
};
static_assert(kStages * sizeof(Stage<float, kMaxStreams>) <= 99 * 1024,
              "the most that sm_86 gives a block");

/// A block's columns, and how its threads move them between the arrays and the ring.
template <class Stored, int kStreams>
struct Slice {
  using T = Compute<Stored>;
  const MhcPreBackwardProblem& problem;
  int stream;
  int64_t column;
  int count;

  __device__ const MhcShape& shape() const { return problem.gates.shape; }
  __device__ Stretch<Stored> in_streams(int64_t token) const {
    return {(token * shape().n + stream) * shape().width + column,
            token < shape().tokens ? count : 0, shape().tokens * shape().length()};
  }
  __device__ Stretch<Stored> in_one_stream(int64_t token) const {
    return {token * shape().width + column, token < shape().tokens ? count : 0,
            shape().tokens * shape().width};
  }

  __device__ void fetch(Stage<Stored, kStreams>& stage, int64_t first_token) const {
    const int64_t token = first_token + own();
    const auto fetch_rows = [&](const auto& fetch_row) {
      fetch_row(in_streams(token), stage.x[own()], problem.x);
      fetch_row(in_one_stream(token), stage.grad_u[own()], problem.grad_u);
      if (problem.addend == nullptr) return;
      fetch_row(in_streams(token), stage.addend[own()], problem.addend);
    };
    if (in_streams(token).ends_array() || in_one_stream(token).ends_array()) {
      fetch_rows([](const Stretch<Stored>& row, uint4* pieces, const void* array) {
#pragma unroll 1
        for (int i = member(); i <= kSlicePieces; i += kTokenThreads)
          row.template fetch<true>(pieces, array, i);
      });
    } else {
      fetch_rows([](const Stretch<Stored>& row, uint4* pieces, const void* array) {
#pragma unroll
        for (int i = 0; i <= kSlicePieces; i += kTokenThreads) {
          if (i < kSlicePieces || member() == 0)
            row.template fetch<false>(pieces, array, i + member());
        }
      });
    }
    constexpr int kSize = slopes_for(kStreams).size;
    for_own_slopes(kSize, [&](int i) {
      fetch_or_zero<kPieceBytes>(&stage.slopes[own()][i],
                                 static_cast<const T*>(problem.gates.out.data), token * kSize + i,
                                 token < shape().tokens);
    });
  }

  /// Rounds the slopes of the weight's rows that this thread has fetched.
  __device__ void round_slopes(Stage<Stored, kStreams>& stage) const {
    for_own_slopes(sizeof(Stored) == 2 ? problem.gates.gating.rows : 0, [&](int first) {
      T* place = &stage.slopes[own()][first];
      const auto slopes = Run<T>::at(place);
      Run<T>::of([&](int i) { return rounded_factor<Stored>(slopes[i]); }).store(place);
    });
  }

  /// Stores grad_x: the whole pieces, and then the values before and after them one by one.
  __device__ void store(const Stage<Stored, kStreams>& stage, int64_t first_token) const {
    constexpr int kValues = kPieceValues<Stored>;
    const Stretch<Stored> row = in_streams(first_token + own());
    const auto move = [&]<class Values>(Values, int i) {
      const auto read = [&](const uint4* pieces) {
        return Values::at(reinterpret_cast<const Stored*>(pieces) + row.shift() + i);
      };
      Values result = read(stage.x[own()]);
      if (problem.addend != nullptr) result = result + read(stage.addend[own()]);
      result.store(static_cast<Stored*>(problem.grad_x) + row.first + i);
    };
    const int before = min(-row.shift() & (kValues - 1), row.count);
    const int in_pieces = (row.count - before) & -kValues;
#pragma unroll
    for (int piece = 0; piece < kSlicePieces; piece += kTokenThreads) {
      const int i = (piece + member()) * kValues;
      if (i < in_pieces) move(Run<Stored>{}, before + i);
    }
    if (member() < row.count - in_pieces) {
      move(Run<Stored, 1>{}, member() < before ? member() : in_pieces + member());
    }
  }

 private:
  __device__ static int own() { return threadIdx.x / kTokenThreads; }
  __device__ static int member() { return threadIdx.x % kTokenThreads; }

  /// Calls visit(i) where each of this thread's pieces of the first `count` slopes begins.
  template <class Visit>
  __device__ __forceinline__ static void for_own_slopes(int count, const Visit& visit) {
#pragma unroll
    for (int piece = 0; piece * kPieceValues<T> < slopes_for(kStreams).size;
         piece += kTokenThreads) {
      if (const int i = (piece + member()) * kPieceValues<T>; i < count) visit(i);
    }
  }
};

/// A warp's columns of the weight and of its gradient. With g and q as in multiply_tiles, a lane
/// has columns g and g + 8 of tokens 2q and 2q + 1, both in the sums of grad_x and in the factors
/// of x: a sum may take the tokens in any order.
template <class Stored, int kStreams>
class WarpColumns {
 public:
  __device__ explicit WarpColumns(const Slice<Stored, kStreams>& slice) : slice_(slice) {
    visit_weight<Stored>(slice.problem.weight.dtype, [&]<class Weight>(Weight) {
      const auto* from =
          static_cast<const Weight*>(slice.problem.weight.data) + origin() + q() * length();
#pragma unroll
      for (int i = 0; i < 2 * kWeightTiles; ++i, from += 4 * length()) {
        const int columns = columns_in(4 * i + q());
#pragma unroll
        for (int k = 0; k < 2 * kColumnTiles; ++k) {
          const Weight value = 8 * k < columns ? from[8 * k] : Weight{};
          weight_[k / 2][i / 2][i % 2 * 2 + k % 2] = Factor::nearest(static_cast<T>(value));
        }
      }
    });
  }

  /// Adds a tile to the weight's gradient, and replaces its x with grad_x.
  __device__ void multiply(Stage<Stored, kStreams>& stage) {
    constexpr MhcSlopes kAt = slopes_for(kStreams);
    // Tokens that are a multiple of eight apart have the same shift, in every tile.
    const auto own = [&](uint4* pieces, const Stretch<Stored>& row, int c, int k) -> Stored& {
      return reinterpret_cast<Stored*>(pieces)[row.shift() + own_column() + 16 * c + k / 2 * 8];
    };
    const auto own_x = [&](int c, int t, int k) -> Stored& {
      return own(stage.x[token_of(t, k)], slice_.in_streams(token_of(0, k)), c, k);
    };

    Factor x[kColumnTiles][kTokenTiles][4];
    T sums[kColumnTiles][kTokenTiles][4];
    for_each_sum([&](int c, int t, int k) {
      const T* slopes = stage.slopes[token_of(t, k)];
      const auto value = static_cast<T>(own_x(c, t, k));
      const auto grad_u = static_cast<T>(
          own(stage.grad_u[token_of(t, k)], slice_.in_one_stream(token_of(0, k)), c, k));
      x[c][t][k % 2 * 2 + k / 2] = Factor::exact(value);
      sums[c][t][k] =
          multiply_add(slopes[kAt.pre + slice_.stream], grad_u, slopes[kAt.shrink] * value);
    });

#pragma unroll
    for (int r = 0; r < kWeightTiles; ++r) {
      if (8 * r >= rows()) break;
      // Tensor cores truncate as they add, so each tile starts from zero and joins the long sum
      // with a rounded addition.
      T products[kColumnTiles][4] = {};
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        Factor along_rows[2];
        Factor along_tokens[2];
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          along_rows[k] = Factor::exact(stage.slopes[8 * t + g()][8 * r + 4 * k + q()]);
          along_tokens[k] = Factor::exact(stage.slopes[token_of(t, k)][8 * r + g()]);
        }
#pragma unroll
        for (int c = 0; c < kColumnTiles; ++c) {
          multiply_tiles(products[c], x[c][t], along_tokens);
          multiply_tiles(sums[c][t], weight_[c][r], along_rows);
        }
      }
#pragma unroll
      for (int k = 0; k < 4 * kColumnTiles; ++k) grad_[k / 4][r][k % 4] += products[k / 4][k % 4];
    }
    for_each_sum([&](int c, int t, int k) { own_x(c, t, k) = static_cast<Stored>(sums[c][t][k]); });
  }

  __device__ void store(int group) const {
    const AnyFloats& sums = slice_.problem.group_sums;
    visit_weight<Stored>(sums.dtype, [&]<class Sum>(Sum) {
      Sum* to =
          static_cast<Sum*>(sums.data) + origin() + (int64_t{group} * rows() + 2 * q()) * length();
#pragma unroll
      for (int i = 0; i < 2 * kWeightTiles; to += (i % 2 == 0 ? 1 : 7) * length(), ++i) {
        const int columns = columns_in(i / 2 * 8 + 2 * q() + i % 2);
#pragma unroll
        for (int k = 0; k < 2 * kColumnTiles; ++k) {
          if (8 * k < columns) to[8 * k] = static_cast<Sum>(grad_[k / 2][i / 2][k % 2 * 2 + i % 2]);
        }
      }
    });
  }

 private:
  using T = Compute<Stored>;
  using Factor = FactorFor<Stored>;
  static constexpr int kColumnTiles = kColumns<Stored> / kWarps<Stored> / 16;
  static constexpr int kTokenTiles = kTokens<Stored> / 8;
  static constexpr int kWeightTiles = mix_rows(kStreams) / 8;

  __device__ static int g() { return threadIdx.x % kWarpSize / 4; }
  __device__ static int q() { return threadIdx.x % 4; }
  __device__ static int token_of(int t, int k) { return 8 * t + 2 * q() + k % 2; }
  __device__ static int own_column() { return threadIdx.x / kWarpSize * 16 * kColumnTiles + g(); }
  __device__ int rows() const { return slice_.problem.gates.gating.rows; }
  __device__ int64_t length() const { return slice_.shape().length(); }
  __device__ int64_t origin() const { return slice_.in_streams(0).first + own_column(); }
  /// How many columns a row of the weight has in the slice, from this lane's first on.
  __device__ int columns_in(int row) const {
    return row < rows() ? slice_.count - own_column() : 0;
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_sum(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kTokenTiles * kColumnTiles * 4; ++i) {
      visit(i / 4 % kColumnTiles, i / 4 / kColumnTiles, i % 4);
    }
  }

  const Slice<Stored, kStreams>& slice_;
  Factor weight_[kColumnTiles][kWeightTiles][4];
  T grad_[kColumnTiles][kWeightTiles][4] = {};
};

template <class Stored, int kStreams>
__global__ void __launch_bounds__(kWarps<Stored>* kWarpSize,
                                  MhcBackwardPlan::blocks_on_an_sm(kStreams))
    general_project_backward_kernel(const __grid_constant__ MhcPreBackwardProblem problem) {
  extern __shared__ __align__(128) char shared[];
  auto* stages = reinterpret_cast<Stage<Stored, kStreams>*>(shared);
  const MhcShape& shape = problem.gates.shape;
  const int slices = problem.plan.slices;
  const int group = blockIdx.x / slices;
  // The blocks that read the same columns of grad_u run together, and find them in L2.
  const int index = blockIdx.x % slices;
  const int64_t column = int64_t{index / shape.n} * kColumns<Stored>;
  const Slice<Stored, kStreams> slice{
      problem, index % shape.n, column,
      static_cast<int>(smaller(shape.width - column, kColumns<Stored>))};
  const int64_t begin = int64_t{group} * kTokens<Stored>;
  const int step = static_cast<int>(problem.plan.groups) * kTokens<Stored>;

  const auto fetch = [&](int64_t first_token, int stage) {
    if (first_token < shape.tokens) slice.fetch(stages[stage], first_token);
    __pipeline_commit();
  };
#pragma unroll 1
  for (int stage = 0; stage + 1 < kStages; ++stage) fetch(begin + stage * step, stage);
  WarpColumns<Stored, kStreams> columns(slice);

  int stage = 0;
  int previous = kStages - 1;
  for (int64_t first = begin;; first += step) {
    __pipeline_wait_prior(kStages - 2);
    if (first < shape.tokens) slice.round_slopes(stages[stage]);
    __syncthreads();
    if (first > begin) slice.store(stages[previous], first - step);
    if (first >= shape.tokens) break;
    __syncwarp();
    fetch(first + (kStages - 1) * step, previous);
    columns.multiply(stages[stage]);
    previous = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  columns.store(group);
}

template <class Stored, int kStreams>
void launch_projection(const MhcPreBackwardProblem& problem, const Queue& queue) {
  allow_all_shared_memory<general_project_backward_kernel<Stored, kStreams>>(queue.caps);
  launch(general_project_backward_kernel<Stored, kStreams>,
         {problem.plan.slices * problem.plan.groups, kWarps<Stored> * kWarpSize,
          kStages * sizeof(Stage<Stored, kStreams>)},
         queue.stream, problem);
}

}  // namespace

void project_backward_in_general(const MhcPreBackwardProblem& problem, const Queue& queue) {
  visit_float(problem.gates.shape.dtype, [&]<class Stored>(Stored) {
    const bool few = problem.gates.shape.n <= kFewStreams;
    (few ? launch_projection<Stored, kFewStreams> : launch_projection<Stored, kMaxStreams>)(problem,
                                                                                            queue);
  });
}

}  // namespace rabbet::detail::gpu
