// The scan on any GPU from sm_80, for codes of any length and alignment. A warp is one worker for
// 16 queries.
//
// The order of a row's bits does not change a distance, so a lane loads 16 neighbouring bytes
// straight into the registers of mma.sync, and no tile passes through shared memory. Neighbouring
// warps take the same tiles for different queries, so all but the first find them in L1.
#include "cuda/pieces.cuh"
#include "ops/bits/search/filter.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = 8;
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

__device__ __forceinline__ void add_tile(WarpFilter::Scores& sums, const LaneQueries& queries,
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
    const Rows& all = problem.queries;
    const char* row = all.row(smaller<int64_t>(first_query + lane, all.count - 1));
    ends[lane] = load_exactly(row + all.length / 16 * 16, all.length % 16);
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

}  // namespace

void scan(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  const int groups = ceil_div(problem.queries.count, kWarpQueries);
  launch(scan_kernel, {ceil_div(groups * round.workers, kWarps), kWarps * kWarpSize}, queue.stream,
         problem, round, groups);
}

}  // namespace rabbet::detail::gpu
