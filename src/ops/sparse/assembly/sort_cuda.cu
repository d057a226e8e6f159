// Sorts the keys of each row on chip. A short row is sorted in the registers of a thread or a warp.
// A longer one is listed as tiles, which blocks sort in shared memory and then merge in pairs, so
// that a row of any length takes O(n log n) and the whole GPU.
#include <bit>

#include "ops/sparse/assembly/kernels.h"
#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr uint64_t kPadding = ~uint64_t{0};
constexpr int kKeysEach = kTileKeys / kThreads;
static_assert(kKeysEach * kWarpSize == kWarpSortKeys);

__device__ __forceinline__ void order(uint64_t& low, uint64_t& high) {
  const bool swap = high < low;
  const uint64_t least = swap ? high : low;
  high = swap ? low : high;
  low = least;
}

/// Keys in shared memory, spaced so that lanes which each take kKeysEach in a row use all the
/// banks.
template <int kKeys>
struct SharedKeys {
  uint64_t slots[kKeys + kKeys / kKeysEach];
  __device__ uint64_t& operator[](uint32_t i) { return slots[i + i / kKeysEach]; }
};

/// A bitonic sort by kTeam lanes (1 or 32), where key i is key i % kEach of lane i / kEach. Each
/// merge first compares mirror images, so that every exchange puts the smaller key first.
template <int kTeam, int kEach, int kLevels = std::countr_zero<unsigned>(kTeam * kEach)>
__device__ __forceinline__ void sort_in_registers(const uint64_t* row, int length,
                                                  uint64_t (&keys)[kEach]) {
  const int lane = threadIdx.x % kTeam;
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    keys[e] = e * kTeam + lane < length ? row[e * kTeam + lane] : kPadding;
  }

#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
#pragma unroll
    for (int step = 0; step < kLevels; ++step) {
      if (step > level) continue;
      const int distance = 1 << (level - step);
      const int flip = step == 0 ? 2 * distance - 1 : distance;
      if (distance < kEach) {
#pragma unroll
        for (int e = 0; e < kEach; ++e) {
          if ((e & distance) == 0) order(keys[e], keys[(e ^ flip) % kEach]);
        }
      } else {
        const bool keeps_larger = (lane & distance / kEach) != 0;
        uint64_t others[kEach];
#pragma unroll
        for (int e = 0; e < kEach; ++e) {
          others[e] = __shfl_xor_sync(kAllLanes, keys[(e ^ flip) % kEach], flip / kEach);
        }
#pragma unroll
        for (int e = 0; e < kEach; ++e) {
          if ((keys[e] < others[e]) == keeps_larger) keys[e] = others[e];
        }
      }
    }
  }
}

/// Sets `bits` in scratch.heads, from key `first` on. They may straddle two words, so call it with
/// `half` 0 and with `half` 1, from one lane or from two.
__device__ __forceinline__ void mark_heads(const StructureProblem& problem, int32_t first,
                                           uint32_t bits, int half) {
  const auto word = static_cast<uint32_t>(uint64_t{bits} << first % 32 >> 32 * half);
  if (word != 0) atomicOr(problem.scratch.heads + first / 32 + half, word);
}

/// A warp writes out the keys [first, first + 32) of a sorted row, or as many as there are.
template <class Keys>
__device__ __forceinline__ void write_sorted(const StructureProblem& problem, Keys&& row,
                                             int32_t start, int32_t first, int32_t length) {
  const int lane = threadIdx.x % kWarpSize;
  bool is_head = false;
  if (lane < length - first) {
    const int32_t i = first + lane;
    const uint64_t key = row[i];
    is_head = column_of(row[larger(i - 1, 0)]) != column_of(key) || i == 0;
    problem.sorted_columns[start + i] = column_of(key);
    problem.sources[start + i] = position_of(key);
  }
  const uint32_t heads = __ballot_sync(kAllLanes, is_head);
  if (lane < 2) mark_heads(problem, start + first, heads, lane);
}

__device__ __forceinline__ void sort_by_thread(const StructureProblem& problem, int32_t start,
                                               int32_t length) {
  uint64_t keys[kThreadSortKeys];
  sort_in_registers<1>(problem.scratch.keys + start, length, keys);
  uint32_t heads = 1;
#pragma unroll
  for (int i = 0; i < kThreadSortKeys; ++i) {
    if (i >= length) break;
    if (i > 0 && column_of(keys[i]) != column_of(keys[i - 1])) heads |= 1U << i;
    problem.sorted_columns[start + i] = column_of(keys[i]);
    problem.sources[start + i] = position_of(keys[i]);
  }
  mark_heads(problem, start, heads, 0);
  mark_heads(problem, start, heads, 1);
}

/// The keys leave by way of shared memory, so that neighbouring lanes write neighbouring ones.
template <int kEach>
__device__ __forceinline__ void sort_by_warp(const StructureProblem& problem, int32_t start,
                                             int32_t length, SharedKeys<kWarpSortKeys>& sorted) {
  uint64_t keys[kEach];
  sort_in_registers<kWarpSize>(problem.scratch.keys + start, length, keys);
  __syncwarp();
#pragma unroll
  for (int e = 0; e < kEach; ++e) sorted[threadIdx.x % kWarpSize * kEach + e] = keys[e];
  __syncwarp();
#pragma unroll
  for (int e = 0; e < kEach; ++e) write_sorted(problem, sorted, start, e * kWarpSize, length);
}

__global__ void __launch_bounds__(kThreads, blocks_per_sm(5))
    sort_short_rows_kernel(const __grid_constant__ StructureProblem problem, int rows_per_warp) {
  __shared__ SharedKeys<kWarpSortKeys> of_warp[kThreads / kWarpSize];
  const StructureScratch& scratch = problem.scratch;
  const int64_t grid_rows = problem.triplets.grid_rows;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t first_row = global_thread() / kWarpSize * rows_per_warp;
  int32_t start = 0;
  int32_t length = 0;
  if (lane < rows_per_warp && first_row + lane < grid_rows) {
    start = scratch.row_starts[first_row + lane];
    length = scratch.row_starts[first_row + lane + 1] - start;
  }
  if (length > 0 && length <= kThreadSortKeys) sort_by_thread(problem, start, length);

  SharedKeys<kWarpSortKeys>& sorted = of_warp[threadIdx.x / kWarpSize];
  for (uint32_t left = __ballot_sync(kAllLanes, length > kThreadSortKeys); left != 0;
       left &= left - 1) {
    const int owner = __ffs(left) - 1;
    const int32_t first = __shfl_sync(kAllLanes, start, owner);
    const int32_t keys = __shfl_sync(kAllLanes, length, owner);
    if (keys <= 32) {
      sort_by_warp<1>(problem, first, keys, sorted);
    } else if (keys <= 64) {
      sort_by_warp<2>(problem, first, keys, sorted);
    } else if (keys <= 128) {
      sort_by_warp<4>(problem, first, keys, sorted);
    } else if (keys <= kWarpSortKeys) {
      sort_by_warp<kKeysEach>(problem, first, keys, sorted);
    } else {
      const int32_t tiles = ceil_div(keys, kTileKeys);
      const int32_t slot =
          __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(&scratch.counters->row_tiles, tiles) : 0, 0);
      if (lane == 0 && tiles > 1)
        atomicMax(&scratch.counters->most_merge_rounds, merge_rounds(keys));
      for (int32_t i = lane; i < tiles; i += kWarpSize) {
        scratch.row_tiles[slot + i] = {static_cast<int32_t>(first_row + owner), i};
      }
    }
  }
}

/// The row that entry `slot` of scratch.row_tiles belongs to, and that tile's place in it.
struct LongRow {
  int32_t start;
  int32_t length;
  int32_t tile_start;  ///< Within the row.
  int32_t tile_length;

  __device__ LongRow(const StructureScratch& scratch, int slot) {
    const RowTile tile = scratch.row_tiles[slot];
    start = scratch.row_starts[tile.row];
    length = scratch.row_starts[tile.row + 1] - start;
    tile_start = tile.index * kTileKeys;
    tile_length = smaller(length - tile_start, kTileKeys);
  }

  /// Where the row is before merge round `round`. Each round moves it to the other array of keys,
  /// and it starts in the one that lets it end in `keys`.
  __device__ uint64_t* before_round(const StructureScratch& scratch, int round) const {
    return ((merge_rounds(length) - round) % 2 == 0 ? scratch.keys : scratch.spare_keys) + start;
  }
};

/// Merges the sorted runs [begin, middle) and [middle, end) in place. The whole thread block must
/// call it, and a thread makes the kKeysEach keys that follow the first `done` of the result.
__device__ __forceinline__ void merge_in_shared(SharedKeys<kTileKeys>& keys, int begin, int middle,
                                                int end, int done) {
  __syncthreads();
  int low = larger(done - (end - middle), 0);
  for (int high = smaller(done, middle - begin); low < high;) {
    const int taken = (low + high) / 2;
    if (keys[begin + taken] < keys[middle + done - 1 - taken]) {
      low = taken + 1;
    } else {
      high = taken;
    }
  }
  int first = begin + low;
  int second = middle + done - low;
  uint64_t from_first = first < middle ? keys[first] : kPadding;
  uint64_t from_second = second < end ? keys[second] : kPadding;
  uint64_t merged[kKeysEach];
#pragma unroll
  for (uint64_t& key : merged) {
    const bool takes_first = from_first < from_second;
    key = takes_first ? from_first : from_second;
    const int next = takes_first ? ++first : ++second;
    const uint64_t refill = next < (takes_first ? middle : end) ? keys[next] : kPadding;
    from_first = takes_first ? refill : from_first;
    from_second = takes_first ? from_second : refill;
  }
  __syncthreads();
#pragma unroll
  for (int e = 0; e < kKeysEach; ++e) keys[threadIdx.x * kKeysEach + e] = merged[e];
}

__device__ __forceinline__ void write_tile(SharedKeys<kTileKeys>& keys, uint64_t* to, int length) {
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < length; i += kThreads) to[i] = keys[i];
}

__global__ void __launch_bounds__(kThreads, 4) sort_tiles_kernel(StructureScratch scratch) {
  __shared__ SharedKeys<kTileKeys> keys;
  const int mine = threadIdx.x * kKeysEach;
  const int of_warp = mine / kWarpSortKeys * kWarpSortKeys;
  for (int slot = blockIdx.x; slot < scratch.counters->row_tiles; slot += gridDim.x) {
    const LongRow row(scratch, slot);
    const int length = row.tile_length;
    __syncthreads();
    if (of_warp < length) {
      uint64_t sorted[kKeysEach];
      sort_in_registers<kWarpSize>(scratch.keys + row.start + row.tile_start + of_warp,
                                   length - of_warp, sorted);
#pragma unroll
      for (int e = 0; e < kKeysEach; ++e) keys[mine + e] = sorted[e];
    }
#pragma unroll 1
    for (int run = kWarpSortKeys; run < length; run *= 2) {
      const int begin = smaller(mine & -(2 * run), length);
      merge_in_shared(keys, begin, smaller(begin + run, length), smaller(begin + 2 * run, length),
                      mine - begin);
    }
    write_tile(keys, row.before_round(scratch, 0) + row.tile_start, length);
  }
}

/// How many of the `count` smallest keys of two sorted runs come from the first. The whole warp
/// must call it.
__device__ int32_t taken_from_first(const uint64_t* first, int32_t first_length,
                                    const uint64_t* second, int32_t second_length, int32_t count) {
  return warp_partition_point(
      larger(count - second_length, 0), smaller(count, first_length),
      [&](int32_t i) { return __ldcg(first + i) < __ldcg(second + (count - 1 - i)); });
}

/// Makes one tile of the merge of two neighbouring runs. Other SMs wrote them during this launch,
/// so they are read past L1.
__device__ void merge_tile(const StructureScratch& scratch, const LongRow& row, int round) {
  __shared__ SharedKeys<kTileKeys> keys;
  __shared__ int32_t taken[2];
  const int64_t run = int64_t{kTileKeys} << round;
  if (row.length <= run) return;
  const int32_t pair_start = row.tile_start & ~(2 * run - 1);
  const int32_t first_length = smaller<int64_t>(row.length - pair_start, run);
  const int32_t second_length = smaller<int64_t>(row.length - pair_start - first_length, run);
  const uint64_t* first = row.before_round(scratch, round) + pair_start;
  const uint64_t* second = first + first_length;
  const int32_t done = row.tile_start - pair_start;

  if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
    const int32_t count =
        taken_from_first(first, first_length, second, second_length, done + warp * row.tile_length);
    if (threadIdx.x % kWarpSize == 0) taken[warp] = count;
  }
  __syncthreads();
  const int32_t split = taken[1] - taken[0];
  uint64_t loaded[kKeysEach];
#pragma unroll
  for (int e = 0; e < kKeysEach; ++e) {
    const int i = smaller<int>(e * kThreads + threadIdx.x, row.tile_length - 1);
    loaded[e] = __ldcg(i < split ? first + taken[0] + i : second + (done - taken[0] + i - split));
  }
#pragma unroll
  for (int e = 0; e < kKeysEach; ++e) keys[e * kThreads + threadIdx.x] = loaded[e];
  merge_in_shared(keys, 0, split, row.tile_length, threadIdx.x * kKeysEach);
  write_tile(keys, row.before_round(scratch, round + 1) + row.tile_start, row.tile_length);
}

/// All rounds are one launch, since most inputs need none. A thread block takes merges from a
/// counter, in order of round, so it waits only for merges that running blocks already hold. The
/// blocks therefore need not all be resident.
__global__ void __launch_bounds__(kThreads, 5) merge_tiles_kernel(StructureScratch scratch) {
  __shared__ int32_t merge;
  StructureCounters& counters = *scratch.counters;
  const int32_t tiles = counters.row_tiles;
  const int32_t merges = tiles * counters.most_merge_rounds;
  if (blockIdx.x >= merges) return;
  while (true) {
    if (threadIdx.x == 0) {
      const int32_t next = merge = atomicAdd(&counters.merges_taken, 1);
      const volatile int32_t& done = counters.merges_done;
      while (next < merges && done < next / tiles * tiles) __nanosleep(200);
      __threadfence();
    }
    __syncthreads();
    if (merge >= merges) return;
    merge_tile(scratch, LongRow(scratch, merge % tiles), merge / tiles);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&counters.merges_done, 1);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 8)
    write_long_rows_kernel(const __grid_constant__ StructureProblem problem) {
  const StructureScratch& scratch = problem.scratch;
  for (int slot = blockIdx.x; slot < scratch.counters->row_tiles; slot += gridDim.x) {
    const LongRow row(scratch, slot);
#pragma unroll 1
    for (int first = threadIdx.x / kWarpSize * kWarpSize; first < row.tile_length;
         first += kThreads) {
      write_sorted(problem, scratch.keys + row.start, row.start, row.tile_start + first,
                   row.length);
    }
  }
}

}  // namespace

void sort_rows(const StructureProblem& problem, const Queue& queue) {
  const StructureScratch& scratch = problem.scratch;
  const int64_t n = problem.triplets.n;
  const int64_t grid_rows = problem.triplets.grid_rows;
  if (n == 0 || grid_rows == 0) return;
  // A warp takes its rows one after another, so it gets about as many keys as its longest sort.
  const int rows_per_warp = larger<int64_t>(smaller(kWarpSortKeys * grid_rows / n, kWarpSize), 1);
  const int64_t warps = ceil_div(grid_rows, rows_per_warp);
  launch(sort_short_rows_kernel, {ceil_div(warps * kWarpSize, kThreads), kThreads}, queue.stream,
         problem, rows_per_warp);
  if (n <= kWarpSortKeys) return;
  const Grid grid{smaller(most_row_tiles(n), 8 * queue.caps.sm_count), kThreads};
  launch(sort_tiles_kernel, grid, queue.stream, scratch);
  if (n > kTileKeys) launch(merge_tiles_kernel, grid, queue.stream, scratch);
  launch(write_long_rows_kernel, grid, queue.stream, problem);
}

}  // namespace rabbet::detail::gpu
