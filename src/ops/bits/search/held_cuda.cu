// The held scan, on any GPU, for codes of up to 128 bytes that start at multiples of 16. A warp is
// one worker. It holds a tile of 64 codes in its registers, and takes all of its block's queries
// past them, 16 at a time or 8 of an index. So loading a tile and counting its bits is paid once
// for many products, and no warp waits for another.
//
// Every measure ends in a Sieve.
#include "cuda/overlap.cuh"
#include "ops/bits/search/sieve.cuh"
#include "ops/bits/search/warp_tile.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = GpuSearchPlan::kHeldWorkers;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowSteps = GpuSearchPlan::kMostHeldBytes / kStepBytes;
constexpr int kParts = GpuSearchPlan::kBlockQueries / kWarpQueries;  ///< Of a block's queries.
static_assert(GpuSearchPlan::kBlockQueries <= kThreads);

/// One plane of a part of the queries, as each lane gives it to the instruction.
struct Operand {
  uint4 of[kRowSteps][2][kWarpSize];

  /// Called by a warp.
  template <class Score>
  __device__ void fill(const SearchProblem& problem, int first_query, int plane) {
    const int lane = threadIdx.x % kWarpSize;
    const int length = problem.codes.length;
#pragma unroll
    for (int step = 0; step < kRowSteps; ++step) {
      const int byte = step * kStepBytes + lane % kRowLanes * 16;
      const auto piece = [&](int which) {
        return load_exactly(operand_row<Score>(problem, first_query, plane, which) + byte,
                            length - byte);
      };
      const uint4 upper = piece(0);
      const uint4 lower = piece(1);
      of[step][0][lane] = {upper.x, lower.x, upper.y, lower.y};
      of[step][1][lane] = {upper.z, lower.z, upper.w, lower.w};
    }
  }
};

class HeldTile {
 public:
  __device__ __forceinline__ HeldTile(const Rows& codes, int64_t first_row)
      : length_(codes.length) {
    const int own = afresh(lane());
    const int rows = smaller<int64_t>(codes.count - first_row, kTileRows) - own / kRowLanes;
    const int bytes = length_ - own % kRowLanes * 16;
    const char* first = codes.row(first_row + own / kRowLanes) + own % kRowLanes * 16;
    const auto piece = [&](int step, int j) {
      return first + 8 * j * codes.pitch_bytes + step * kStepBytes;
    };
#pragma unroll
    for (int j = 0; j < kTileRows / 8; ++j) {
#pragma unroll
      for (int step = 0; step < kRowSteps; ++step) {
        const bool is_whole = 8 * j < rows && bytes - step * kStepBytes >= 16;
        pieces_[step][j] = is_whole ? load_aligned(piece(step, j)) : uint4{};
      }
    }
#pragma unroll
    for (int step = 0; step < kRowSteps; ++step) {
      const int left = bytes - step * kStepBytes;
      if (left <= 0 || left >= 16) continue;
#pragma unroll
      for (int j = 0; j < kTileRows / 8; ++j) {
        if (8 * j < rows) pieces_[step][j] = load_last_piece(piece(step, j), left);
      }
    }
  }

  /// The set bits of codes 2 lane and 2 lane + 1. Each eight codes are multiplied by an operand
  /// with ones in a different row, so all their counts land in the same registers.
  __device__ __forceinline__ uint2 count_ones() const {
    uint32_t sums[2 * kRowSteps][4] = {};
#pragma unroll
    for (int j = 0; j < kTileRows / 8; ++j) {
      const uint32_t ones = lane() / kRowLanes == j ? ~0U : 0;
#pragma unroll
      for (int step = 0; step < kRowSteps; ++step) {
        const uint4 piece = pieces_[step][j];
        count_common(sums[2 * step], {ones, 0, ones, 0}, piece.x, piece.y);
        count_common(sums[2 * step + 1], {ones, 0, ones, 0}, piece.z, piece.w);
      }
    }
    uint2 total = {};
#pragma unroll
    for (const auto& sum : sums) total = {total.x + sum[0], total.y + sum[1]};
    return total;
  }

  template <int kPlanes>
  __device__ __forceinline__ void multiply(TileSums& sums, const Operand (&planes)[kPlanes]) const {
#pragma unroll
    for (int step = 0; step < kRowSteps; ++step) {
      if (step > 0 && step * kStepBytes >= length_) break;
#pragma unroll
      for (int i = 0; i < 2 * kPlanes; ++i) {
        const uint4 queries = planes[i / 2].of[step][i % 2][lane()];
#pragma unroll
        for (int j = 0; j < kTileRows / 8; ++j) {
          const uint4 piece = pieces_[step][j];
          count_common(sums + 4 * j, queries, i % 2 == 0 ? piece.x : piece.z,
                       i % 2 == 0 ? piece.y : piece.w);
        }
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  int length_;
  uint4 pieces_[kRowSteps][kTileRows / 8];
};

template <class Score>
__global__ void __launch_bounds__(kThreads, 3)
    held_kernel(const __grid_constant__ SearchProblem problem,
                const __grid_constant__ SearchRound round, int groups) {
  using WarpSieve = Sieve<Score, kTileRows / 64>;
  using Terms = typename WarpSieve::Terms;
  constexpr int kQueries = WarpSieve::kQueries;
  __shared__ Operand operands[kParts][Score::kDigitPlanes];
  __shared__ int32_t query_ones[kParts * kQueries];
  __shared__ typename WarpSieve::Queries all_queries[kWarps][kParts];
  __shared__ Terms all_terms[kWarps];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  // Neighbouring blocks take the same tiles for different queries, so all but one find them in L2.
  const int worker = blockIdx.x / groups * kWarps + warp;
  const int first_query = blockIdx.x % groups * kParts * kQueries;
  const int parts =
      smaller(ceil_div(static_cast<int>(problem.queries.count) - first_query, kQueries), kParts);
  follow_previous_kernel();

  for (int i = warp; i < parts * Score::kDigitPlanes; i += kWarps) {
    const int part = i / Score::kDigitPlanes;
    const int plane = i % Score::kDigitPlanes;
    operands[part][plane].template fill<Score>(problem, first_query + part * kQueries, plane);
  }
  if (threadIdx.x < parts * kQueries) {
    uint4 end;
    query_ones[threadIdx.x] = start_query(problem, first_query + threadIdx.x, end);
  }
  __syncthreads();
  if (worker >= round.workers) return;
  auto& queries = all_queries[warp];
#pragma unroll 1
  for (int part = 0; part < parts && lane < kQueries; ++part) {
    queries[part].start(problem, round, first_query + part * kQueries,
                        query_ones[part * kQueries + lane]);
  }

  Terms& terms = all_terms[warp];
  for_each_tile<int64_t>(round, worker, kTileRows, [&](int64_t first_row, int64_t next_row) {
    const HeldTile codes(problem.codes, first_row);
    const typename Terms::Details details[] = {Terms::read(problem, first_row + 2 * lane),
                                               Terms::read(problem, first_row + 2 * lane + 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t row = next_row + 2 * afresh(lane) + i;
      if (row < problem.codes.count) prefetch_to_l2(problem.codes.row(row));
    }
    const uint2 ones = codes.count_ones();
    __syncwarp();
    terms.set(2 * lane, problem.measure(), ones.x, details[0]);
    terms.set(2 * lane + 1, problem.measure(), ones.y, details[1]);
    __syncwarp();
    const typename WarpSieve::Tile tile(terms, first_row);
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      TileSums sums = {};
      WarpSieve sieve(problem, queries[part], tile, sums, first_query + part * kQueries);
      sieve.prefetch(next_row);
      codes.multiply(sums, operands[part]);
      sieve.sift(afresh(worker), round.seeds);
    }
  });
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    queries[part].finish(problem, first_query + part * kQueries, worker);
  }
}

}  // namespace

void scan_held(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  const bool estimates = problem.measure() == Measure::kEstimate;
  const int groups = ceil_div(problem.queries.count,
                              GpuSearchPlan::kBlockQueries / (estimates ? Estimate::kDigits : 1));
  launch(estimates ? held_kernel<Estimate> : held_kernel<Overlap>,
         starting_early({groups * ceil_div(round.workers, kWarps), kThreads}, queue), queue.stream,
         problem, round, groups);
}

}  // namespace rabbet::detail::gpu
