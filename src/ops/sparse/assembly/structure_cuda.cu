// Building a structure on the GPU, by row buckets in place of one global sort:
//
//   count    each triplet takes the next place in its row, with an integer atomic
//   scan     the rows' lengths become their starts
//   scatter  each triplet writes its key there; shuffled ones go by way of lists
//   sort     each row by itself (sort_cuda.cu), which undoes the atomics' arbitrary order, and
//            leaves a bit for each key that starts a block
//   scan     the bits before each word
//   emit     columns, offsets and the summation map
//
// How many triplets are real is known only on the device, so every grid covers all n.
#include <bit>
#include <cub/block/block_scan.cuh>
#include <cub/device/device_scan.cuh>

#include "ops/sparse/assembly/kernels.h"
#include "ops/sparse/warp.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kListThreads = kMostLists;
constexpr int kListKeys = kListThreads * kItems;
/// Fewer keys than this stay in L2, where scattering them costs no more than listing them.
constexpr int64_t kFewestListed = 3 << 20;
constexpr int64_t kMostListed = int64_t{kMostLists} * kMostLists << kWindowShift;

/// Each triplet's place in its row. These borrow `sources`, which is written only after the keys
/// have been scattered or listed.
__device__ int32_t* places(const StructureProblem& problem) { return problem.sources; }

RABBET_HOST_DEVICE bool may_list(int64_t n) { return n >= kFewestListed && n <= kMostListed; }

/// Whether the keys go by way of lists. A lone key fills a quarter of a sector, and memory takes
/// such writes several times more slowly than three passes of whole sectors.
__device__ bool is_shuffled(const StructureProblem& problem, int64_t real) {
  return may_list(real) &&
         problem.scratch.counters->shuffled_tiles > real / (2 * kThreads * kItems);
}

__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ StructureProblem problem) {
  const int64_t real = problem.triplets.real_count();
  if (item(0) - threadIdx.x >= real) return;
  const int lane = threadIdx.x % kWarpSize;
  int32_t rows[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    rows[i] = item(i) < real ? problem.triplets.row_of(item(i)) : TripletFilter::kSkipped;
  }
  // Neighbours in one row, as a mesh's element has them, share an atomic.
  int leaders[kItems];
  int32_t starts[kItems] = {};
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool leads = __shfl_up_sync(kAllLanes, rows[i], 1) != rows[i] || lane == 0;
    const uint32_t leading = __ballot_sync(kAllLanes, leads);
    leaders[i] = 31 - __clz(leading & (kAllLanes >> (31 - lane)));
    const uint32_t later = leading >> lane >> 1;
    const int run = later != 0 ? __ffs(later) : kWarpSize - lane;
    if (leads && rows[i] >= 0) starts[i] = atomicAdd(problem.scratch.row_starts + rows[i], run);
    if (leads && rows[i] == TripletFilter::kOutside && problem.first_outside != nullptr) {
      atomicMax(&problem.scratch.counters->outside_from_end,
                static_cast<int32_t>(problem.triplets.n - item(i)));
    }
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int32_t place = __shfl_sync(kAllLanes, starts[i], leaders[i]) + lane - leaders[i];
    if (item(i) < real) places(problem)[item(i)] = rows[i] >= 0 ? place : -1;
  }
  // The first warp judges for the thread block whether neighbouring triplets have distant rows.
  if (threadIdx.x >= kWarpSize) return;
  const int32_t before = __shfl_up_sync(kAllLanes, rows[0], 1);
  const bool far =
      (rows[0] | before) >= 0 && abs(rows[0] - before) > problem.triplets.grid_rows / 64;
  if (__popc(__ballot_sync(kAllLanes, far)) > kWarpSize / 2 && lane == 0) {
    atomicAdd(&problem.scratch.counters->shuffled_tiles, 1);
  }
}

/// Makes the keys of a thread's triplets, which are `spacing` apart. at[i] is where key i belongs
/// in scratch.keys, or -1 for a skipped triplet.
__device__ __forceinline__ void make_keys(const StructureProblem& problem, int64_t first,
                                          int spacing, int64_t real, uint64_t (&keys)[kItems],
                                          int32_t (&at)[kItems]) {
  int32_t rows[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int64_t triplet = smaller(first + i * spacing, real - 1);
    at[i] = first + i * spacing < real ? places(problem)[triplet] : -1;
    rows[i] = problem.triplets.row_at(triplet);
    keys[i] = make_key(static_cast<uint32_t>(problem.triplets.col_at(triplet)), triplet);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (at[i] >= 0) at[i] += problem.scratch.row_starts[rows[i]];
  }
}

__global__ void __launch_bounds__(kThreads, 8)
    scatter_kernel(const __grid_constant__ StructureProblem problem) {
  const int64_t real = problem.triplets.real_count();
  if (item(0) >= real || is_shuffled(problem, real)) return;
  uint64_t keys[kItems];
  int32_t at[kItems];
  make_keys(problem, item(0), kThreads, real, keys, at);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (at[i] >= 0) problem.scratch.keys[at[i]] = keys[i];
  }
}

/// List l holds the keys that go to [l << shift, (l + 1) << shift), in any order. Each place gets
/// exactly one key, so the list can lie at those very indices.
struct Lists {
  uint64_t* keys;
  int32_t* destinations;
  int32_t* lengths;
  int shift;
};

/// Adds a thread block's keys to the lists from first_list on. It groups them in shared memory
/// first, so that each list gets one run of neighbouring writes.
__device__ __forceinline__ void add_to_lists(const Lists& lists, int32_t first_list,
                                             const uint64_t (&keys)[kItems],
                                             const int32_t (&at)[kItems]) {
  using Scan = cub::BlockScan<int32_t, kListThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int32_t starts[kMostLists];
  __shared__ int32_t moves[kMostLists];  // From a place in the next two arrays to one in the list.
  __shared__ int32_t grouped_at[kListKeys];
  __shared__ uint64_t grouped_keys[kListKeys];
  const auto list_of = [&](int32_t place) { return (place >> lists.shift) - first_list; };

  starts[threadIdx.x] = 0;
  __syncthreads();
  int32_t ranks[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (at[i] >= 0) ranks[i] = atomicAdd(starts + list_of(at[i]), 1);
  }
  __syncthreads();
  const uint32_t list = first_list + threadIdx.x;
  const int32_t count = starts[threadIdx.x];
  const int32_t listed = count == 0 ? 0 : atomicAdd(lists.lengths + list, count);
  int32_t start;
  int32_t total;
  Scan(scan).ExclusiveSum(count, start, total);
  starts[threadIdx.x] = start;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (at[i] < 0) continue;
    const int32_t slot = starts[list_of(at[i])] + ranks[i];
    grouped_at[slot] = at[i];
    grouped_keys[slot] = keys[i];
  }
  moves[threadIdx.x] = (list << lists.shift) + listed - start;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int slot = i * kListThreads + threadIdx.x;
    if (slot >= total) break;
    const int32_t entry = moves[list_of(grouped_at[slot])] + slot;
    lists.destinations[entry] = grouped_at[slot];
    lists.keys[entry] = grouped_keys[slot];
  }
}

__global__ void __launch_bounds__(kListThreads, 3)
    list_by_region_kernel(const __grid_constant__ StructureProblem problem, Lists regions) {
  const int32_t real = problem.triplets.real_count();
  if (!is_shuffled(problem, real)) return;
  for (int32_t base = blockIdx.x * kListKeys; base < real; base += gridDim.x * kListKeys) {
    uint64_t keys[kItems];
    int32_t at[kItems];
    make_keys(problem, base + threadIdx.x, kListThreads, real, keys, at);
    add_to_lists(regions, 0, keys, at);
  }
}

__global__ void __launch_bounds__(kListThreads, 3)
    list_by_window_kernel(const __grid_constant__ StructureProblem problem, Lists regions,
                          Lists windows) {
  if (!is_shuffled(problem, problem.triplets.real_count())) return;
  const int32_t total = problem.scratch.row_starts[problem.triplets.grid_rows];
  for (int32_t base = blockIdx.x * kListKeys; base < total; base += gridDim.x * kListKeys) {
    uint64_t keys[kItems];
    int32_t at[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int32_t entry = base + i * kListThreads + threadIdx.x;
      at[i] = entry < total ? regions.destinations[entry] : -1;
      keys[i] = entry < total ? regions.keys[entry] : 0;
    }
    add_to_lists(windows, base >> regions.shift << (regions.shift - kWindowShift), keys, at);
  }
}

/// Puts each window's list in order, where it lies.
__global__ void __launch_bounds__(kListThreads, 3)
    order_windows_kernel(const __grid_constant__ StructureProblem problem, Lists windows) {
  constexpr int kWindowKeys = 1 << kWindowShift;
  __shared__ uint64_t ordered[kWindowKeys];
  if (!is_shuffled(problem, problem.triplets.real_count())) return;
  const int32_t total = problem.scratch.row_starts[problem.triplets.grid_rows];
  for (int32_t base = blockIdx.x * kWindowKeys; base < total; base += gridDim.x * kWindowKeys) {
    const int32_t length = smaller(total - base, kWindowKeys);
    constexpr int kEach = kWindowKeys / kListThreads;
    uint64_t keys[kEach];
    int32_t at[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int entry = i * kListThreads + threadIdx.x;
      at[i] = entry < length ? windows.destinations[base + entry] : -1;
      keys[i] = entry < length ? windows.keys[base + entry] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (at[i] >= 0) ordered[at[i] - base] = keys[i];
    }
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < length; i += kListThreads) windows.keys[base + i] = ordered[i];
  }
}

__global__ void __launch_bounds__(kThreads, 8) count_heads_kernel(StructureScratch scratch) {
  const int64_t word = global_thread();
  if (word < scratch.head_words) scratch.heads_before[word] = __popc(scratch.heads[word]);
}

/// The number of blocks that start before this key.
__device__ int32_t blocks_before(const StructureScratch& scratch, int32_t key) {
  return __ldg(scratch.heads_before + key / 32) +
         __popc(__ldg(scratch.heads + key / 32) & ((1U << key % 32) - 1));
}

__global__ void __launch_bounds__(kThreads)
    emit_kernel(const __grid_constant__ StructureProblem problem) {
  const StructureScratch& scratch = problem.scratch;
  const int32_t total = scratch.row_starts[problem.triplets.grid_rows];
  int32_t blocks[kItems];
  int32_t columns[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    blocks[i] = -1;
    if (item(i) >= total) continue;
    const int32_t key = item(i);
    columns[i] = problem.sorted_columns[key];
    const int32_t block = blocks_before(scratch, key);
    if (__ldg(scratch.heads + key / 32) >> key % 32 & 1) blocks[i] = block;
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (blocks[i] >= 0) {
      problem.columns[blocks[i]] = columns[i];
      problem.source_offsets[blocks[i]] = item(i);
    }
    if (item(i) <= problem.triplets.grid_rows) {
      problem.offsets[item(i)] = blocks_before(scratch, scratch.row_starts[item(i)]);
    }
  }
  if (item(0) != 0) return;
  problem.source_offsets[blocks_before(scratch, total)] = total;
  if (problem.first_outside != nullptr) {
    const int32_t from_end = scratch.counters->outside_from_end;
    *problem.first_outside = from_end == 0 ? -1 : problem.triplets.n - from_end;
  }
}

/// Replaces each count with the sum of those before it.
void scan_in_place(const StructureScratch& scratch, int32_t* counts, int64_t size,
                   const Queue& queue) {
  size_t bytes = scratch.scan_bytes;
  check_cuda(cub::DeviceScan::ExclusiveSum(scratch.scan, bytes, counts, static_cast<uint32_t>(size),
                                           static_cast<cudaStream_t>(queue.stream)),
             "scan");
}

}  // namespace

void deal_into_rows(const StructureProblem& problem, const Queue& queue) {
  const StructureScratch& scratch = problem.scratch;
  const int64_t n = problem.triplets.n;
  launch(count_kernel, grid_for(n), queue.stream, problem);
  scan_in_place(scratch, scratch.row_starts, problem.triplets.grid_rows + 1, queue);
  launch(scatter_kernel, grid_for(n), queue.stream, problem);
  if (n < kFewestListed) return;

  // The two rounds make about equally many lists, which keeps the runs of both long.
  const int levels = std::bit_width<uint64_t>(smaller(n, kMostListed) - 1) - kWindowShift;
  const Lists regions{scratch.spare_keys, problem.source_offsets, scratch.counters->in_region,
                      kWindowShift + (levels + 1) / 2};
  const Lists windows{scratch.keys, problem.sources, scratch.in_window, kWindowShift};
  const Grid grid{6 * queue.caps.sm_count, kListThreads};
  launch(list_by_region_kernel, grid, queue.stream, problem, regions);
  launch(list_by_window_kernel, grid, queue.stream, problem, regions, windows);
  launch(order_windows_kernel, grid, queue.stream, problem, windows);
}

void build_structure(const StructureProblem& problem, const Queue& queue) {
  const StructureScratch& scratch = problem.scratch;
  const int64_t n = problem.triplets.n;
  const int64_t rows = problem.triplets.grid_rows;
  clear(scratch.row_starts, scratch.cleared_words * sizeof(int32_t), queue.stream);
  deal_into_rows(problem, queue);
  sort_rows(problem, queue);
  launch(count_heads_kernel, {ceil_div(scratch.head_words, kThreads), kThreads}, queue.stream,
         scratch);
  scan_in_place(scratch, scratch.heads_before, scratch.head_words, queue);
  launch(emit_kernel, grid_for(larger(n, rows + 1)), queue.stream, problem);
}

}  // namespace rabbet::detail::gpu
