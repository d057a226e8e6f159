// The staged scan, on any GPU, for long codes that start at multiples of 16 bytes. A block is one
// worker, and its warps have different queries. Tiles of 64 codes pass through a ring in shared
// memory, 128 bytes of each row to a stage.
//
// Each thread counts the bits of the pieces that it copied, so a stage needs only one barrier. A
// warp multiplies each piece of a code by two operands: two steps of 16 queries, or the two planes
// of 8 queries of an index. That halves what it reads from shared memory, which would otherwise
// take longer than the product. The operands come from L1.
//
// Every measure ends in a Sieve.
#include "cuda/overlap.cuh"
#include "ops/bits/search/sieve.cuh"
#include "ops/bits/search/warp_tile.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStages = 3;
constexpr int kStageSteps = 2;
constexpr int kStageBytes = kStageSteps * kStepBytes;
constexpr int kOperands = 2;
static_assert(kWarps * kOperands * kWarpQueries == GpuSearchPlan::kBlockQueries);

/// A step's pieces lie row after row, so a warp reads eight codes from neighbouring addresses.
using Stage = uint4[kStageSteps][kTileRows * kRowLanes];

/// A piece that does not exist is not read, and becomes zeros.
__device__ __forceinline__ void start_copy(uint4& to, const char* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(&to))),
               "l"(from), "r"(exists ? 16 : 0)
               : "memory");
}

/// Goes through a worker's tiles, a stage at a time, ahead of the product.
class Loader {
 public:
  static constexpr int kRowsEach = kTileRows * kRowLanes / kThreads;

  __device__ Loader(const Rows& codes, const SearchRound& round, int worker)
      : codes_(codes),
        round_(round),
        tile_(first_tile_of(round, worker)),
        left_(round.tiles - worker) {}

  /// After the last tile it still commits a group, an empty one, since `finish` counts groups.
  __device__ __forceinline__ void start(Stage& stage) {
    if (left_ > 0) {
      const int length = codes_.length;
      const int rows = smaller<int64_t>(codes_.count - tile_ * kTileRows, kTileRows);
      const int byte = byte_ + threadIdx.x % kRowLanes * 16;
      const char* first = codes_.row(tile_ * kTileRows + threadIdx.x / kRowLanes) + byte;
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        const int piece = i * kThreads + threadIdx.x;
        const char* from = first + i * (kThreads / kRowLanes) * codes_.pitch_bytes;
        const int left = piece / kRowLanes < rows ? length - byte : 0;
#pragma unroll
        for (int step = 0; step < kStageSteps; ++step) {
          const int rest = left - step * kStepBytes;
          if (rest > 0 && rest < 16) [[unlikely]] {
            stage[step][piece] = load_last_piece(from + step * kStepBytes, rest);
          } else {
            start_copy(stage[step][piece], from + step * kStepBytes, rest > 0);
          }
        }
      }
      byte_ += kStageBytes;
      if (byte_ >= length) {
        byte_ = 0;
        tile_ = wrapped_sum(tile_, round_.worker_step, round_.order.count);
        left_ -= round_.workers;
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  /// Waits for this thread's copies into the oldest stage, and adds their set bits to `ones`.
  __device__ __forceinline__ static void finish(const Stage& stage, int (&ones)[kRowsEach]) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
        ones[i] += count_ones(stage[step][i * kThreads + threadIdx.x]);
      }
    }
  }

 private:
  const Rows& codes_;
  const SearchRound& round_;
  int64_t tile_;
  int64_t left_;
  int byte_ = 0;
};

/// A lane's part of its warp's queries, for one stage. What lies past a row's end meets only zeros.
template <class Score>
struct Operands {
  static constexpr int kSums = kOperands / Score::kDigitPlanes;

  uint4 of[kOperands][kStageSteps][2];

  __device__ __forceinline__ void load(const SearchProblem& problem, int first_query,
                                       const uint4* ends, int first_byte) {
    const int length = problem.codes.length;
    const int byte = first_byte + threadIdx.x % kRowLanes * 16;
#pragma unroll
    for (int operand = 0; operand < kOperands; ++operand) {
      uint4 pieces[kStageSteps][2] = {};
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const int skipped = operand % kSums * kWarpQueries;
        const char* from =
            operand_row<Score>(problem, first_query + skipped, operand / kSums, which) + byte;
#pragma unroll
        for (int step = 0; step < kStageSteps; ++step) {
          const int left = length - byte - step * kStepBytes;
          // An index's planes are whole pieces, so only other queries have a partial one.
          if constexpr (Score::kDigits == 1) {
            pieces[step][which] = ends[skipped + 8 * which + threadIdx.x % kWarpSize / kRowLanes];
          }
          if (left >= 16) pieces[step][which] = load_aligned(from + step * kStepBytes);
        }
      }
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
        // Clearing what is past the end changes no sum. But without some arithmetic here, the
        // compiler moves these registers into place again before every instruction.
        const uint32_t real = (byte + step * kStepBytes - length) >> 31;
        const auto [upper, lower] = pieces[step];
        of[operand][step][0] = {upper.x & real, lower.x & real, upper.y & real, lower.y & real};
        of[operand][step][1] = {upper.z & real, lower.z & real, upper.w & real, lower.w & real};
      }
    }
  }

  __device__ __forceinline__ void multiply(TileSums (&sums)[kSums], const Stage& stage,
                                           int left) const {
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) {
      if (step > 0 && step * kStepBytes >= left) break;
#pragma unroll
      for (int j = 0; j < kTileRows / 8; ++j) {
        const uint4 piece = stage[step][j * kWarpSize + threadIdx.x % kWarpSize];
#pragma unroll
        for (int operand = 0; operand < kOperands; ++operand) {
          count_common(sums[operand % kSums] + 4 * j, of[operand][step][0], piece.x, piece.y);
          count_common(sums[operand % kSums] + 4 * j, of[operand][step][1], piece.z, piece.w);
        }
      }
    }
  }
};

template <class Score>
__global__ void __launch_bounds__(kThreads, 3)
    staged_kernel(const __grid_constant__ SearchProblem problem,
                  const __grid_constant__ SearchRound round, int groups) {
  using WarpSieve = Sieve<Score, kTileRows / 64>;
  using Terms = typename WarpSieve::Terms;
  constexpr int kSums = Operands<Score>::kSums;
  constexpr int kQueries = kSums * WarpSieve::kQueries;
  __shared__ Stage stages[kStages];
  __shared__ Terms terms[kStages];
  __shared__ typename WarpSieve::Queries all_queries[kWarps][kSums];
  __shared__ uint4 ends[kWarps][kQueries];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  // Neighbouring blocks take the same tiles for different queries, so all but one find them in L2.
  const int worker = blockIdx.x / groups;
  const int first_query = (blockIdx.x % groups * kWarps + warp) * kQueries;
  const int own_queries = static_cast<int>(problem.queries.count) - first_query;
  const int length = problem.codes.length;
  follow_previous_kernel();

  Loader loader(problem.codes, round, worker);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) loader.start(stages[stage]);
  auto& queries = all_queries[warp];
#pragma unroll 1
  for (int i = 0; i < kSums && lane < WarpSieve::kQueries; ++i) {
    const int first = i * WarpSieve::kQueries;
    queries[i].start(problem, round, first_query + first,
                     start_query(problem, first_query + first + lane, ends[warp][first + lane]));
  }
  __syncwarp();

  // Of the lanes that copy the same rows, one leaves the terms of each. It reads that row's details
  // a tile ahead, or their latency would hold up the block.
  const bool leaves_terms = lane % kRowLanes < Loader::kRowsEach;
  const int own_code = (lane % kRowLanes * kThreads + threadIdx.x) / kRowLanes;
  typename Terms::Details details{};
  if (leaves_terms)
    details = Terms::read(problem, first_tile_of(round, worker) * kTileRows + own_code);
  int stage = kStages - 1;
  for_each_tile<int64_t>(round, worker, kTileRows, [&](int64_t first_row, int64_t next_row) {
    TileSums sums[kSums] = {};
    int ones[Loader::kRowsEach] = {};
    int byte = 0;
#pragma unroll 1
    do {
      const int previous = stage;
      stage = wrapped_sum(stage, 1, kStages);
      Operands<Score> operands;
      if (own_queries > 0) operands.load(problem, first_query, ends[warp], byte);
      Loader::finish(stages[stage], ones);
      if (byte + kStageBytes >= length) {
        int own_ones = 0;
#pragma unroll
        for (int i = 0; i < Loader::kRowsEach; ++i) {
          ones[i] += __shfl_xor_sync(kAllLanes, ones[i], 1);
          ones[i] += __shfl_xor_sync(kAllLanes, ones[i], 2);
          if (lane % kRowLanes == i) own_ones = ones[i];
        }
        if (leaves_terms) {
          terms[stage].set(own_code, problem.measure(), own_ones, details);
          details = Terms::read(problem, next_row + own_code);
        }
      }
      __syncthreads();
      loader.start(stages[previous]);
      if (own_queries > 0) operands.multiply(sums, stages[stage], length - byte);
      byte += kStageBytes;
    } while (byte < length);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (i * WarpSieve::kQueries >= own_queries) break;
      const int first = afresh(first_query + i * WarpSieve::kQueries);
      const typename WarpSieve::Tile tile(terms[stage], first_row);
      WarpSieve sieve(problem, queries[i], tile, sums[i], first);
      sieve.prefetch(next_row);
      sieve.sift(worker, round.seeds);
    }
  });
#pragma unroll
  for (int i = 0; i < kSums; ++i)
    queries[i].finish(problem, first_query + i * WarpSieve::kQueries, worker);
}

template <class Score>
void launch_staged(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  const int groups = ceil_div(problem.queries.count,
                              kWarps * Operands<Score>::kSums * kWarpQueries / Score::kDigits);
  launch(staged_kernel<Score>, starting_early({groups * round.workers, kThreads}, queue),
         queue.stream, problem, round, groups);
}

}  // namespace

void scan_staged(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  if (problem.measure() != Measure::kEstimate) return launch_staged<Overlap>(problem, round, queue);
  launch_staged<Estimate>(problem, round, queue);
}

}  // namespace rabbet::detail::gpu
