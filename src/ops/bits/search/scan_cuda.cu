// The scan on any GPU from sm_80, for codes of any length and alignment. A warp is one worker for
// 16 queries, or for 8 of an index.
//
// The order of a row's bits does not change a distance, so a lane loads 16 neighbouring bytes
// straight into the registers of mma.sync, and no tile passes through shared memory. Neighbouring
// warps take the same tiles for different queries, so all but the first find them in L1.
#include "cuda/pieces.cuh"
#include "ops/bits/search/sieve.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kSieveWarps = 4;
constexpr int kWarpQueries = GpuSearchPlan::kWarpQueries;
constexpr int kTileRows = GpuSearchPlan::kPortableTileRows;
constexpr int kStepBytes = 64;

using WarpFilter = Filter<kTileRows / 64>;

/// A piece whose first `left` bytes are all ones, and whose others are zeros.
__device__ __forceinline__ uint4 first_bytes(int left) {
  const auto word = [&](int i) { return __funnelshift_lc(~0U, 0, larger(8 * left - 32 * i, 0)); };
  return {word(0), word(1), word(2), word(3)};
}

__device__ __forceinline__ void count_common(uint32_t* sums, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/// The instruction has an XOR form, but from sm_90 on each use of it is a function call. Only the
/// `real` bits count, and `a` has no others set.
__device__ __forceinline__ void add_distances(uint32_t* sums, uint4 a, uint2 real, uint2 b) {
  count_common(sums, {a.x ^ real.x, a.y ^ real.x, a.z ^ real.y, a.w ^ real.y}, b.x, b.y);
  count_common(sums, a, ~b.x, ~b.y);
}

/// The rows that a lane reads: every eighth from `first`, with the last in place of those past it.
struct LaneRows {
  const char* first;
  int64_t pitch_bytes;
  int last;

  __device__ LaneRows(const Rows& rows, int64_t first_row)
      : first(rows.row(first_row)),
        pitch_bytes(rows.pitch_bytes),
        last(smaller<int64_t>(rows.count - first_row, kTileRows) - 1) {}

  __device__ const char* operator[](int j) const {
    return first + smaller<int>(8 * j + threadIdx.x % kWarpSize / 4, last) * pitch_bytes;
  }
};

/// A lane's two queries.
struct LaneQueries {
  LaneRows rows;
  const uint4* ends;  ///< The warp's queries' last, partial pieces, which are slow to load.

  __device__ uint4 piece(int which, int byte, int left) const {
    if (left >= 16) return load_aligned(rows[which] + byte);
    return left > 0 ? ends[8 * which + threadIdx.x % kWarpSize / 4] : uint4{};
  }
};

/// load(j) gives the lane's piece of its code j. Bytes past the row's end may hold anything.
template <class Load>
__device__ __forceinline__ void add_step(WarpFilter::Scores& sums, const LaneQueries& queries,
                                         int byte, int left, const Load& load) {
  uint4 pieces[kTileRows / 8];
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) pieces[j] = load(j);
  const uint4 upper = queries.piece(0, byte, left);
  const uint4 lower = queries.piece(1, byte, left);
  const uint4 real = first_bytes(left);
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) {
    add_distances(sums + 4 * j, {upper.x, lower.x, upper.y, lower.y}, {real.x, real.y},
                  {pieces[j].x, pieces[j].y});
  }
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) {
    add_distances(sums + 4 * j, {upper.z, lower.z, upper.w, lower.w}, {real.z, real.w},
                  {pieces[j].z, pieces[j].w});
  }
}

/// What a Sieve needs of a tile: the bits that each code has in common with each of the lane's two
/// rows of queries, and all its set bits, which are those in common with a row of ones.
template <class Score>
struct Counts {
  WarpFilter::Scores common = {};
  WarpFilter::Scores ones = {};
  int plane_bytes;
};

template <class Score, class Load>
__device__ __forceinline__ void add_step(Counts<Score>& counts, const LaneQueries& queries,
                                         int byte, int left, const Load& load) {
  uint4 pieces[kTileRows / 8];
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) pieces[j] = load(j);
  const auto add = [&](uint32_t* sums, uint4 upper, uint4 lower) {
#pragma unroll
    for (int j = 0; j < kTileRows / 8; ++j) {
      count_common(sums + 4 * j, {upper.x, lower.x, upper.y, lower.y}, pieces[j].x, pieces[j].y);
      count_common(sums + 4 * j, {upper.z, lower.z, upper.w, lower.w}, pieces[j].z, pieces[j].w);
    }
  };
  add(counts.ones, first_bytes(left), uint4{});
  if constexpr (Score::kDigits == 1) {
    add(counts.common, queries.piece(0, byte, left), queries.piece(1, byte, left));
  } else {
    // The planes are whole pieces, and both of the lane's rows belong to its first query.
    const auto piece = [&](int plane) {
      return left > 0 ? queries.piece(0, plane * counts.plane_bytes + byte, 16) : uint4{};
    };
#pragma unroll
    for (int plane = 0; plane < Score::kDigitPlanes; ++plane) {
      add(counts.common, piece(plane), piece(Score::kDigitPlanes + plane));
    }
  }
}

/// Leaves a query's last, partial piece in `end`, and returns the query.
__device__ __forceinline__ const char* load_end(const Rows& queries, int query, uint4& end) {
  const char* row = queries.row(smaller<int64_t>(query, queries.count - 1));
  end = load_exactly(row + queries.length / 16 * 16, queries.length % 16);
  return row;
}

template <class Sums>
__device__ __forceinline__ void add_tile(Sums& sums, const LaneQueries& queries,
                                         const Rows& all_codes, int64_t first_row) {
  const LaneRows codes(all_codes, first_row);
  const int length = all_codes.length;
  // The empty asm stops the compiler from keeping what it derives from `own` from tile to tile,
  // which would take more registers than sm_80 has.
  int own = threadIdx.x % 4 * 16;
  asm volatile("" : "+r"(own));
  int step = 0;
  if (all_codes.rows_aligned(16)) {
#pragma unroll 1
    for (; step + kStepBytes <= length; step += kStepBytes) {
      const int byte = step + own;
      add_step(sums, queries, byte, 16, [&](int j) { return load_aligned(codes[j] + byte); });
    }
  } else if (first_row + kTileRows + kSkewedOverrun <= all_codes.count) {
#pragma unroll 1
    for (; step < length; step += kStepBytes) {
      const int byte = step + own;
      // Rows that are eight apart are equally skewed.
      const char* first = codes[0] + byte;
      add_step(sums, queries, byte, length - byte, [&](int j) {
        return load_skewed(first + 8 * j * codes.pitch_bytes, skew_of(first), length - byte);
      });
    }
  }
#pragma unroll 1
  for (; step < length; step += kStepBytes) {
    const int byte = step + own;
    add_step(sums, queries, byte, length - byte,
             [&](int j) { return load_exactly(codes[j] + byte, length - byte); });
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    scan_kernel(const __grid_constant__ SearchProblem problem,
                const __grid_constant__ SearchRound round, int groups) {
  __shared__ QueryState all_states[kWarps][kWarpQueries];
  __shared__ uint4 query_ends[kWarps][kWarpQueries];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, global_thread() / kWarpSize, 0);
  const int worker = warp / groups;
  const int first_query = warp % groups * kWarpQueries;
  if (worker >= round.workers) return;

  QueryState* states = all_states[warp % kWarps];
  uint4* ends = query_ends[warp % kWarps];
  if (lane < kWarpQueries) {
    states[lane] = QueryState::starting(problem, round, first_query + lane, 0);
    load_end(problem.queries, first_query + lane, ends[lane]);
  }
  __syncwarp();

  const LaneQueries queries{{problem.queries, first_query}, ends};
  for_each_tile<int64_t>(round, worker, kTileRows, [&](int64_t first_row, int64_t) {
    const bool keeps[] = {problem.keeps(first_row + lane), problem.keeps(first_row + 32 + lane)};
    WarpFilter::Scores scores = {};
    add_tile(scores, queries, problem.codes, first_row);

    const unsigned kept[] = {__ballot_sync(kAllLanes, keeps[0]) >> lane % 4 * 2,
                             __ballot_sync(kAllLanes, keeps[1]) >> lane % 4 * 2};
#pragma unroll
    for (int i = 0; i < kTileRows / 2; ++i) {
      const int code = i / 4 * 8 + i % 2;
      const bool is_kept = (kept[code / 32] >> code % 32 & 1) != 0;
      scores[i] = scores[i] * kChainRows + (is_kept ? WarpFilter::place_of(code) : kExcluded);
    }
    WarpFilter filter(states, first_row);
    if (filter.finds_any(scores)) {
      // The empty asm stops the compiler from working out the list's address before the loop, where
      // sm_80 has no register to keep it in.
      int query = first_query;
      asm volatile("" : "+r"(query));
      filter.collect(scores, problem, problem.list(query, worker), round.seeds);
    }
  });
  if (lane < kWarpQueries && first_query + lane < problem.queries.count) {
    problem.size(first_query + lane, worker) = states[lane].count;
  }
}

template <class Score>
__global__ void __launch_bounds__(kSieveWarps* kWarpSize, 3)
    sieve_kernel(const __grid_constant__ SearchProblem problem,
                 const __grid_constant__ SearchRound round, int groups) {
  using WarpSieve = Sieve<Score, kTileRows / 64>;
  using Terms = typename WarpSieve::Terms;
  struct Shared {
    typename WarpSieve::Queries queries;
    Terms terms;
    uint4 ends[kWarpQueries];
    int32_t ones[kTileRows];
  };
  __shared__ Shared all_shared[kSieveWarps];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, global_thread() / kWarpSize, 0);
  const int worker = warp / groups;
  const int first_query = warp % groups * WarpSieve::kQueries;
  if (worker >= round.workers) return;

  Shared& shared = all_shared[warp % kSieveWarps];
  if (lane < WarpSieve::kQueries) {
    const auto count = [](uint4 x) {
      return __popc(x.x) + __popc(x.y) + __popc(x.z) + __popc(x.w);
    };
    const char* query = load_end(problem.queries, first_query + lane, shared.ends[lane]);
    int ones = count(shared.ends[lane]);
    for (int byte = 0; byte + 16 <= problem.queries.length && !Terms::kEstimates; byte += 16) {
      ones += count(load_aligned(query + byte));
    }
    shared.queries.start(problem, round, first_query, ones);
  }
  __syncwarp();

  const LaneQueries queries{{problem.queries, first_query}, shared.ends};
  for_each_tile<int64_t>(round, worker, kTileRows, [&](int64_t first_row, int64_t) {
    const typename Terms::Details details[] = {Terms::read(problem, first_row + lane),
                                               Terms::read(problem, first_row + kWarpSize + lane)};
    Counts<Score> counts{.plane_bytes = static_cast<int>(problem.codes.length)};
    add_tile(counts, queries, problem.codes, first_row);
#pragma unroll
    for (int i = 0; i < kTileRows / 4; ++i) {
      if (lane < 4) shared.ones[i / 2 * 8 + 2 * lane + i % 2] = counts.ones[i / 2 * 4 + i % 2];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int code = i * kWarpSize + lane;
      shared.terms.set_ones(code, problem.measure(), shared.ones[code],
                            shared.terms.set_details(code, details[i]));
    }
    __syncwarp();
    WarpSieve(problem, shared.queries, shared.terms, counts.common, first_query, first_row)
        .sift(worker, round.seeds);
  });
  shared.queries.finish(problem, first_query, worker);
}

template <class Score>
void launch_sieve(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  const int groups = ceil_div(problem.queries.count, kWarpQueries / Score::kDigits);
  launch(sieve_kernel<Score>,
         {ceil_div(groups * round.workers, kSieveWarps), kSieveWarps * kWarpSize}, queue.stream,
         problem, round, groups);
}

}  // namespace

void sieve(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  if (problem.measure() == Measure::kEstimate) return launch_sieve<Estimate>(problem, round, queue);
  launch_sieve<Overlap>(problem, round, queue);
}

void scan(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  const int groups = ceil_div(problem.queries.count, kWarpQueries);
  launch(scan_kernel, {ceil_div(groups * round.workers, kWarps), kWarps * kWarpSize}, queue.stream,
         problem, round, groups);
}

}  // namespace rabbet::detail::gpu
