// What a GPU does around the scan for some searches: packing each query's mask before it, and
// sorting the matches within a radius after it.
#include "cuda/pieces.cuh"
#include "ops/bits/search/sieve.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsEach = 32;  ///< Of a mask, for one thread.
constexpr int kSortThreads = 1024;
constexpr int kRunMatches = 2 * kSortThreads;

Grid covering(int64_t count, int threads, const Queue& queue) {
  return {smaller<int64_t>(ceil_div(count, threads), int64_t{32} * queue.caps.sm_count), threads};
}

__global__ void __launch_bounds__(kThreads, 4)
    pack_masks_kernel(const __grid_constant__ SearchProblem problem, int64_t query_threads,
                      uint32_t query_blocks) {
  const int64_t query = blockIdx.x / query_blocks;
  const int64_t thread = int64_t{blockIdx.x % query_blocks} * kThreads + threadIdx.x;
  if (thread >= query_threads) return;
  const int64_t row = thread * kRowsEach;
  const Rows& masks = problem.options.query_masks;
  const int left = smaller<int64_t>(masks.length - row, kRowsEach);
  const char* from = masks.row(problem.options.first_query + query) + row;
  const bool overruns = masks.length - row < kRowsEach + kSkewedOverrun || row == 0;
  const auto piece = [&](int byte) {
    if (is_aligned(from, 16) || overruns) return load_exactly(from + byte, left - byte);
    return load_skewed(from + byte, skew_of(from), 16);
  };
  const uint4 first = piece(0);
  const uint4 second = piece(16);
  // Of every eight rows, each quarter of the lanes has two.
  const auto pack = [&](int quarter, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    uint32_t bits =
        __vsetne4(a, 0) | __vsetne4(b, 0) << 2 | __vsetne4(c, 0) << 4 | __vsetne4(d, 0) << 6;
    bits |= bits >> 7;
    const int byte = row % ScanLayout::kTileRows / kRowsEach;
    mask_bits_at(problem, query, row, quarter)[byte] = bits;
    mask_bits_at(problem, query, row, quarter + 1)[byte] = bits >> 16;
  };
  pack(0, first.x, first.z, second.x, second.z);
  pack(2, first.y, first.w, second.y, second.w);
}

__global__ void __launch_bounds__(kSortThreads, 1)
    sort_runs_kernel(const __grid_constant__ Matches matches) {
  __shared__ Match run[kRunMatches];
  const int64_t kept = matches.kept();
  for (int64_t first = int64_t{blockIdx.x} * kRunMatches; first < kept;
       first += int64_t{gridDim.x} * kRunMatches) {
    const int count = smaller<int64_t>(kept - first, kRunMatches);
    for (int i = threadIdx.x; i < count; i += kSortThreads) run[i] = matches.found[first + i];
    sort_in_block(run, count);
    for (int i = threadIdx.x; i < count; i += kSortThreads) matches.found[first + i] = run[i];
  }
}

/// Merges each two sorted runs into `spare`. No two matches are equal, so a match's place is its
/// place in its own run plus the number of lesser ones in the other.
__global__ void __launch_bounds__(kThreads, 4)
    merge_runs_kernel(const __grid_constant__ Matches matches, int64_t run) {
  const int64_t kept = matches.kept();
  for (int64_t i = global_thread(); i < kept; i += grid_threads()) {
    const int64_t other = smaller((i & -run) ^ run, kept);
    const Match match = matches.found[i];
    const int64_t before = count_less(matches.found + other, smaller(kept - other, run), match);
    matches.spare[(i & ~run) + before] = match;
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    write_matches_kernel(const __grid_constant__ Matches matches, Neighbors out) {
  const int64_t kept = matches.kept();
  for (int64_t i = global_thread(); i < kept; i += grid_threads()) {
    out.write(i, matches.found[i].key);
  }
  for (int64_t query = global_thread(); query <= matches.queries; query += grid_threads()) {
    matches.write_offset(query, matches.found);
  }
}

__global__ void clear_kernel(int64_t* count) { *count = 0; }

}  // namespace

void pack_masks(const SearchProblem& problem, const Queue& queue) {
  const int64_t query_threads = round_up(problem.codes.count, ScanLayout::kTileRows) / kRowsEach;
  const int64_t query_blocks = ceil_div(query_threads, kThreads);
  launch(pack_masks_kernel, {query_blocks * problem.queries.count, kThreads}, queue.stream, problem,
         query_threads, static_cast<uint32_t>(query_blocks));
}

void clear_matches(const SearchProblem& problem, const Queue& queue) {
  launch(clear_kernel, {1, 1}, queue.stream, problem.options.matches.count);
}

void write_matches(const SearchProblem& problem, const Queue& queue) {
  Matches matches = problem.options.matches;
  launch(sort_runs_kernel, covering(ceil_div(matches.capacity, 2), kSortThreads, queue),
         queue.stream, matches);
  for (int64_t run = kRunMatches; run < matches.capacity; run *= 2) {
    launch(merge_runs_kernel, covering(matches.capacity, kThreads, queue), queue.stream, matches,
           run);
    std::swap(matches.found, matches.spare);
  }
  launch(write_matches_kernel,
         covering(larger(matches.capacity, matches.queries + 1), kThreads, queue), queue.stream,
         matches, problem.out);
}

}  // namespace rabbet::detail::gpu
