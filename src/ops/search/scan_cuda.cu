// The scan on any GPU from sm_80, for rows of any length. A warp is one worker for 16 queries.
//
// The order of a row's bits does not change a distance, so a lane loads 16 neighbouring bytes
// straight into the registers of mma.sync, and no tile passes through shared memory. Neighbouring
// warps take the same tiles for different queries, so all but the first find them in L1.
#include "ops/search/filter.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpQueries = GpuSearchPlan::kWarpQueries;
constexpr int kTileRows = GpuSearchPlan::kPortableTileRows;
constexpr int kStepBytes = 64;

using WarpFilter = Filter<kTileRows / 64>;

/// 16 bytes of a row, with zeros past its end.
template <bool kWhole>
__device__ __forceinline__ uint4 load_piece(const char* row, int byte, int length) {
  if (kWhole || byte + 16 <= length) return __ldg(reinterpret_cast<const uint4*>(row + byte));
  uint4 piece = {};
#pragma unroll 1
  for (int i = length - 1; i >= byte; --i) {
    piece = {piece.x << 8 | static_cast<uint8_t>(row[i]), __funnelshift_l(piece.x, piece.y, 8),
             __funnelshift_l(piece.y, piece.z, 8), __funnelshift_l(piece.z, piece.w, 8)};
  }
  return piece;
}

__device__ __forceinline__ void count_common(uint32_t* sums, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/// The instruction has an XOR form, but from sm_90 on each use of it is a function call.
__device__ __forceinline__ void add_distances(uint32_t* sums, uint4 a, uint32_t b0, uint32_t b1) {
  count_common(sums, {~a.x, ~a.y, ~a.z, ~a.w}, b0, b1);
  count_common(sums, a, ~b0, ~b1);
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

template <bool kWhole>
__device__ __forceinline__ void add_step(WarpFilter::Scores& sums, const LaneRows& queries,
                                         const LaneRows& codes, int first_byte, int length) {
  const int byte = first_byte + threadIdx.x % 4 * 16;
  uint4 pieces[kTileRows / 8];
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) pieces[j] = load_piece<kWhole>(codes[j], byte, length);
  const uint4 upper = load_piece<kWhole>(queries[0], byte, length);
  const uint4 lower = load_piece<kWhole>(queries[1], byte, length);
#pragma unroll
  for (int j = 0; j < kTileRows / 8; ++j) {
    add_distances(sums + 4 * j, {upper.x, lower.x, upper.y, lower.y}, pieces[j].x, pieces[j].y);
    add_distances(sums + 4 * j, {upper.z, lower.z, upper.w, lower.w}, pieces[j].z, pieces[j].w);
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    scan_kernel(const __grid_constant__ SearchProblem problem,
                const __grid_constant__ SearchRound round, int groups) {
  __shared__ QueryState all_states[kWarps][kWarpQueries];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, global_thread() / kWarpSize, 0);
  const int worker = warp / groups;
  const int first_query = warp % groups * kWarpQueries;
  if (worker >= round.workers) return;

  QueryState* states = all_states[warp % kWarps];
  if (lane < kWarpQueries)
    states[lane] = QueryState::starting(problem, round, first_query + lane, 0);
  __syncwarp();

  const int length = problem.codes.length;
  const LaneRows queries(problem.queries, first_query);
  for_each_tile<int64_t>(round, worker, kTileRows, [&](int64_t first_row, int64_t) {
    const bool keeps[] = {problem.keeps(first_row + lane), problem.keeps(first_row + 32 + lane)};
    const LaneRows codes(problem.codes, first_row);
    WarpFilter::Scores scores = {};
    int byte = 0;
#pragma unroll 1
    for (; byte + kStepBytes <= length; byte += kStepBytes) {
      add_step<true>(scores, queries, codes, byte, length);
    }
    if (byte < length) add_step<false>(scores, queries, codes, byte, length);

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
      // Worked out before the loop, the list's address would not fit the registers of sm_80.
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
