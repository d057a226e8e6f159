// The plain Hamming search for many queries among few codes, as when k-means assigns its points, on
// any GPU. Lists and their merge would cost far more than the distances here. So a warp takes 16
// queries through all the codes, keeps their nearest in registers, and writes the results itself.
//
// A key here has 32 bits: a distance above an id of FewCodes::kIdBits.
#include "ops/bits/search/warp_tile.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kIdRange = 1 << FewCodes::kIdBits;
static_assert((8 * FewCodes::kMostBytes + 1) * int64_t{kIdRange} <= kExcluded);

/// A query's nearest so far, in order, kEach in each of its four lanes. They are the last k places,
/// so that the worst is always in the same register; those before hold -1, which no key displaces.
template <int kEach>
class Nearest {
 public:
  __device__ explicit Nearest(int k) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys_[i] = rank_of(i, k) < 0 ? -1 : kExcluded;
  }

  /// Takes in the keys of a tile that belong to the lane's query `which`, least first.
  __device__ __forceinline__ void admit(const TileSums& keys, int which) {
    // In unsigned arithmetic the differences from the keys already taken wrap round to huge
    // numbers.
    uint32_t least_untaken = 0;
#pragma unroll 1
    for (;;) {
      uint32_t gap = kExcluded - least_untaken;
#pragma unroll
      for (int i = 0; i < kTileRows / 4; ++i) {
        gap = __viaddmin_u32(keys[i / 2 * 4 + 2 * which + i % 2], -least_untaken, gap);
      }
      gap = min(gap, __shfl_xor_sync(kAllLanes, gap, 1));
      gap = min(gap, __shfl_xor_sync(kAllLanes, gap, 2));
      const int32_t key = least_untaken + gap;
      if (!__any_sync(kAllLanes, lane() == kRowLanes - 1 && key < keys_[kEach - 1])) return;
      insert(key);
      least_untaken = min(key + 1, kExcluded);
    }
  }

  __device__ __forceinline__ void write(const SearchProblem& problem, int64_t query) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int rank = rank_of(i, problem.k);
      if (rank < 0) continue;
      const bool is_filled = keys_[i] < kExcluded;
      problem.out.distances[query * problem.k + rank] =
          is_filled ? keys_[i] >> FewCodes::kIdBits : INT32_MAX;
      problem.out.ids[query * problem.k + rank] = is_filled ? keys_[i] & (kIdRange - 1) : -1;
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kRowLanes; }
  __device__ static int rank_of(int i, int k) { return (lane() - kRowLanes) * kEach + i + k; }

  /// The keys above it move one place on, and the last drops out.
  __device__ __forceinline__ void insert(int32_t key) {
    const int32_t handed_on = __shfl_up_sync(kAllLanes, keys_[kEach - 1], 1);
#pragma unroll
    for (int i = kEach - 1; i > 0; --i) keys_[i] = min(keys_[i], max(keys_[i - 1], key));
    keys_[0] = min(keys_[0], lane() == 0 ? key : max(handed_on, key));
  }

  int32_t keys_[kEach];
};

template <int kEach>
__global__ void __launch_bounds__(kWarps* kWarpSize, blocks_per_sm(4))
    few_codes_kernel(const __grid_constant__ SearchProblem problem) {
  __shared__ uint4 ends[kWarps][kWarpQueries];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int64_t first_query = (int64_t{blockIdx.x} * kWarps + warp) * kWarpQueries;
  if (first_query >= problem.queries.count) return;
  if (lane < kWarpQueries) load_end(problem.queries, first_query + lane, ends[warp][lane]);
  __syncwarp();

  const LaneQueries queries{{problem.queries, first_query}, ends[warp]};
  Nearest<kEach> nearest[] = {Nearest<kEach>(problem.k), Nearest<kEach>(problem.k)};
#pragma unroll 1
  for (int first_row = 0; first_row < problem.codes.count; first_row += kTileRows) {
    TileSums keys = {};
    score_tile<kIdRange>(keys, queries, problem, first_row,
                         [&](int code) { return first_row + lane % kRowLanes * 2 + code; });
#pragma unroll
    for (int which = 0; which < 2; ++which) nearest[which].admit(keys, which);
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int64_t query = first_query + lane / kRowLanes + 8 * which;
    if (query < problem.queries.count) nearest[which].write(problem, query);
  }
}

}  // namespace

void search_few_codes(const SearchProblem& problem, const Queue& queue) {
  launch(problem.k <= kRowLanes ? few_codes_kernel<1>
                                : few_codes_kernel<FewCodes::kMostNeighbors / kRowLanes>,
         {ceil_div(problem.queries.count, kWarps * kWarpQueries), kWarps * kWarpSize}, queue.stream,
         problem);
}

}  // namespace rabbet::detail::gpu
