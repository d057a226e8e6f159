// The plain Hamming scan for a few queries among short codes, on any GPU. The tensor cores would
// multiply mostly padding here, and filtering their results would take longer than reading the
// codes. So a warp is one worker for all the queries, and each lane counts the bits of its own
// rows.
#include "cuda/overlap.cuh"
#include "ops/bits/search/filter.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kTileRows = GpuSearchPlan::kShortTileRows;
constexpr int kRowsEach = kTileRows / kWarpSize;
constexpr int kMostQueries = GpuSearchPlan::kMostShortQueries;
constexpr int kLineBytes = 128;

/// A lane's rows are a warp's width apart, so that neighbouring lanes read neighbouring rows.
using Distances = int32_t[kRowsEach];

/// The rows are loaded kWords words at a time. A row past the last one is not loaded.
template <int kWords>
__device__ __forceinline__ void add_distances(Distances& distances, const char* query,
                                              const Rows& codes, int64_t own_row, int rows_left) {
  using Words = Pack<uint32_t, kWords>;
  const char* first = codes.row(own_row);
#pragma unroll 1
  for (int byte = 0; byte < static_cast<int>(codes.length); byte += sizeof(Words)) {
    Words words[kRowsEach] = {};
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      if (i * kWarpSize < rows_left) {
        words[i] =
            *reinterpret_cast<const Words*>(first + i * kWarpSize * codes.pitch_bytes + byte);
      }
    }
    const auto own = *reinterpret_cast<const Words*>(query + byte);
#pragma unroll
    for (int i = 0; i < kRowsEach * kWords; ++i) {
      distances[i / kWords] +=
          __popc(words[i / kWords].values[i % kWords] ^ own.values[i % kWords]);
    }
  }
}

/// Lists the keys that are under the bound, each lane's best first. A seed is only a lane's best,
/// or, if the round has tiles enough, only the warp's.
__device__ __forceinline__ void collect(Distances& distances, int64_t own_row,
                                        const SearchProblem& problem, const SearchRound& round,
                                        QueryState& state, Key* list) {
#pragma unroll 1
  do {
    int32_t best = INT32_MAX;
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) best = min(best, distances[i] * kRowsEach + i);
    const int place = best % kRowsEach;
    const Key key = make_key(best / kRowsEach, own_row + place * kWarpSize);
    bool takes = key < state.bound;
    if (round.seeds && round.tiles >= 4 * problem.k) takes &= key == smallest_in_warp(key);
    if (!__any_sync(kAllLanes, takes)) return;
    if (state.count + kWarpSize > problem.capacity) {
      keep_smallest(WarpTeam{}, list, problem.k, problem.k + (problem.capacity - problem.k) / 4,
                    state.count, state.bound);
    }
    state.count = WarpTeam::append(list, state.count, takes && key < state.bound, key);
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      if (i == place) distances[i] = distance_of(kNoBound);
    }
  } while (!round.seeds);
}

template <int kWords>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    short_rows_kernel(const __grid_constant__ SearchProblem problem,
                      const __grid_constant__ SearchRound round) {
  __shared__ QueryState all_states[kWarps][kMostQueries];
  const int lane = threadIdx.x % kWarpSize;
  const int worker = __shfl_sync(kAllLanes, global_thread() / kWarpSize, 0);
  const int queries = problem.queries.count;
  const Rows& codes = problem.codes;
  follow_previous_kernel();
  if (worker >= round.workers) return;

  QueryState* states = all_states[worker % kWarps];
  if (lane < queries) states[lane] = QueryState::starting(problem, round, lane, 0);
  __syncwarp();
  // About one row in each line of the cache.
  const int line_rows =
      larger(kLineBytes / larger<int>(smaller<int64_t>(codes.pitch_bytes, kLineBytes), 4), 1);
  for_each_tile<int64_t>(round, worker, kTileRows, [&](int64_t first_row, int64_t next_row) {
    // There are too few workers for their loads alone to keep the memory busy.
    for (int row = lane * line_rows; row < kTileRows && next_row + row < codes.count;
         row += kWarpSize * line_rows) {
      prefetch_to_l2(codes.row(next_row + row));
    }
    const int64_t own_row = first_row + lane;
    const int rows_left = smaller<int64_t>(codes.count - own_row, kTileRows);
    Distances starts;
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) starts[i] = i * kWarpSize < rows_left;
    if (problem.mask != nullptr) {
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        if (starts[i] != 0) starts[i] = problem.mask[own_row + i * kWarpSize];
      }
    }
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) starts[i] = starts[i] != 0 ? 0 : distance_of(kNoBound);
#pragma unroll 1
    for (int query = 0; query < queries; ++query) {
      Distances distances;
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) distances[i] = starts[i];
      add_distances<kWords>(distances, problem.queries.row(query), codes, own_row, rows_left);
      int32_t least = INT32_MAX;
#pragma unroll
      for (const int32_t distance : distances) least = min(least, distance);
      QueryState state = states[query];
      if (__any_sync(kAllLanes, least < distance_limit(state.bound, first_row))) [[unlikely]] {
        collect(distances, own_row, problem, round, state, problem.list(query, worker));
        __syncwarp();
        if (lane == 0) states[query] = state;
        __syncwarp();
      }
    }
  });
  if (lane < queries) problem.size(lane, worker) = states[lane].count;
}

}  // namespace

void scan_short_rows(const SearchProblem& problem, const SearchRound& round, const Queue& queue) {
  const int64_t sizes = alignment_of(problem.codes) | problem.codes.length;
  const auto kernel = sizes % 16 == 0  ? short_rows_kernel<4>
                      : sizes % 8 == 0 ? short_rows_kernel<2>
                                       : short_rows_kernel<1>;
  launch(kernel, starting_early({ceil_div(round.workers, kWarps), kWarps * kWarpSize}, queue),
         queue.stream, problem, round);
}

}  // namespace rabbet::detail::gpu
