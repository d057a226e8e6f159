// The scan on Hopper. A block is one worker for up to 512 queries, which stay in shared memory
// while tiles of 256 codes stream past, 128 bytes of each row to a stage. For a few queries that is
// bound by reading the codes, and for many by the tensor cores.
//
// Warp 0       One thread waits until a stage of the ring is empty, then has TMA fill it.
// Warps 1-3    Count the bits of the rows in each full stage, so that the codes are read once. With
//              a tile's last stage they leave its terms. Then the stage is prepared.
// Warps 4-11   One or two warpgroups. For each 64 of their queries they run wgmma over the tile and
//              filter the result. One has the tensor cores while the other filters. With few
//              queries and short rows, two take the tiles in turn instead, each with lists of its
//              own.
//
// distance = popcount(query) + popcount(code) - 2 popcount(query & code). The first is the query's
// offset, and the second is in the code's term, with its place in a chain and whether it is masked.
// So a score costs one multiply-add, and half of a three-way minimum. TMA reads zeros past the
// edges, which add to none of the three.
//
// That is the plain Hamming search. sieve_sm90.cu gives the same warps other terms and scores.
#pragma once

#include "cuda/overlap.cuh"
#include "cuda/ring.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/wgmma.cuh"
#include "ops/bits/search/filter.cuh"

namespace rabbet::detail::sm90 {

using gpu::kChainRows;
using gpu::kWarpSize;
using gpu::QueryState;

inline constexpr int kTileRows = ScanLayout::kTileRows;
inline constexpr int kStepQueries = ScanLayout::kStepQueries;
inline constexpr int kBlockBytes = ScanLayout::kBlockBytes;
inline constexpr int kDepthBytes = 32;  ///< What one instruction takes of a row.
inline constexpr int kCountingThreads = 3 * kWarpSize;
static_assert(ScanLayout::kMostBytesInTurns == 2 * kDepthBytes);

using Filter = gpu::Filter<kTileRows / 64>;

struct AndPopcount {
  static constexpr char kWgmma[] = "k256.s32.b1.b1.and.popc";
  static constexpr char kSigns[] = "";
};

struct Scan {
  CUtensorMap queries;
  CUtensorMap codes;
  SearchProblem problem;
  SearchRound round;
  ScanLayout layout;
  int group_queries;  ///< Counted in rows of the product, of which an estimate takes two.
  int groups;
  int warpgroups;
  /// How many times a warpgroup multiplies each tile, by 64 queries at a time. Working this out on
  /// the GPU takes a division, which would move the whole loop out of the uniform registers.
  int steps;
  int span_bytes;  ///< A row's length, rounded up to whole stages.
  /// What TMA writes of a row in a stage. It is slow to fill most of a wide box with zeros.
  int box_bytes;
  /// The two warpgroups have the same queries, and take the tiles in turn.
  bool takes_turns;
};

/// If a row fits in one stage, kDepth is the number of wgmma instructions that it takes, and
/// otherwise 0. For such short rows the loops of the general case would cost as much as the filter.
/// kTakesTurns is Scan::takes_turns, for the plain search, which cannot afford to test it. Each row
/// of the product is the sum over kPlanes planes of a query.
template <int kDepth, bool kTakesTurns, int kPlanes = 1>
class ScanBlock {
 public:
  // Neighbouring blocks take the same tiles for different queries, so all but one find them in L2.
  __device__ ScanBlock(char* shared, const Scan& scan)
      : shared_(shared),
        scan_(scan),
        worker_(blockIdx.x / scan.groups),
        first_query_(blockIdx.x % scan.groups * scan.group_queries) {}

  __device__ void set_up() const {
    const int thread = threadIdx.x;
    if (thread < scan_.layout.stages) {
      ring().set_up(thread, 1, (scan_.takes_turns ? 1 : scan_.warpgroups) * kWarpgroupThreads);
      ptx::mbarrier_init(ring().prepared(thread), +kCountingThreads);
    } else if (thread == kWarpSize) {
      ptx::mbarrier_init(queries_full(), 1);
      prefetch_description(scan_.queries);
      prefetch_description(scan_.codes);
    }
    // The instructions may take more of a row than TMA writes.
    for (int byte = scan_.box_bytes; byte < kStageDepth * kDepthBytes; byte += 16) {
      for (int row = thread; row < scan_.layout.stages * kTileRows; row += blockDim.x) {
        *reinterpret_cast<uint4*>(codes_in(0) + swizzled(row, byte)) = {};
      }
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
  }

  __device__ void load() const {
    load_queries();
    load_codes([](int) {});
  }

  __device__ void load_queries() const {
    expect_bytes(queries_full(), span() * scan_.group_queries);
    for (int byte = 0; byte < span(); byte += kBlockBytes) {
      for (int query = 0; query < scan_.group_queries; query += kStepQueries) {
        load_box(queries_at(byte, query), scan_.queries, byte, first_query_ + query, queries_full(),
                 1);
      }
    }
  }

  /// Calls announce(first row) once each tile is on its way.
  template <class Function>
  __device__ void load_codes(const Function& announce) const {
    Slot slot;
    gpu::for_each_tile<int>(scan_.round, worker_, kTileRows, [&](int first_row, int) {
      for (int byte = 0; byte < span(); byte += kBlockBytes, ring().advance(slot)) {
        uint64_t* barrier = ring().start_filling(slot, scan_.box_bytes * kTileRows);
        load_box(codes_in(slot.stage), scan_.codes, byte, first_row, barrier, 1);
      }
      announce(first_row);
    });
  }

  __device__ void count_bits() const {
    constexpr int kRowsEach = ceil_div(kTileRows, kCountingThreads);
    const int thread = threadIdx.x - kWarpSize;
    const auto row_of = [&](int i) { return (thread + i * kCountingThreads) % kTileRows; };
    const int count = static_cast<int>(scan_.problem.codes.count);
    const uint8_t* mask = scan_.problem.mask;
    // The mask is read a tile ahead, or its latency would hold up the ring.
    uint32_t ahead[kRowsEach];
    const auto read_mask = [&](int first_row) {
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) ahead[i] = first_row + row_of(i) < count;
      if (mask == nullptr) return;
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        if (ahead[i] != 0) ahead[i] = mask[first_row + row_of(i)];
      }
    };
    bool started = false;
    Slot slot;
    gpu::for_each_tile<int>(scan_.round, worker_, kTileRows, [&](int first_row, int next_row) {
      if (!started) read_mask(first_row);
      started = true;
      int counts[kRowsEach];
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i)
        counts[i] = ahead[i] != 0 ? 0 : gpu::kExcluded / kChainRows;
      read_mask(next_row);
#pragma unroll 1
      for (int byte = 0; byte < span(); byte += kBlockBytes, ring().advance(slot)) {
        ring().await_full(slot);
        const auto add_row = [&](int i) {
          const int skipped = kTakesTurns ? row_of(i) - thread : i * kCountingThreads;
          counts[i] += count_own_row(slot.stage, skipped);
        };
        // When the warpgroups take turns, the counting warps are the slowest, so all their loads go
        // first. At other times such a burst would hold up the warps that filter.
#pragma unroll
        for (int i = 0; i < kRowsEach && kTakesTurns; ++i) add_row(i);
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          const int row = thread + i * kCountingThreads;
          if (row >= kTileRows) continue;
          if constexpr (!kTakesTurns) add_row(i);
          terms_in(slot.stage, row / 2 % 4)[row / 8 * 2 + row % 2] =
              counts[i] * kChainRows + Filter::place_of(row);
        }
        ptx::mbarrier_arrive(ring().prepared(slot.stage));
      }
    });
  }

  /// `warp` counts from the first that multiplies.
  __device__ void multiply_and_filter(int warp) const {
    start_queries(warp);
    const uint64_t first_a =
        describe_operand(shared_address(queries_at(0, query_of(warp / 4 * kStepQueries))));
    const int list = kTakesTurns ? 2 * worker_ + warp / 4 : worker_;
    bool skips = warp < 4;
    Slot start;
    gpu::for_each_tile<int>(scan_.round, worker_, kTileRows, [&](int first_row, int) {
      skips = !skips;
      if (kTakesTurns && skips) return ring().advance(start);
      if constexpr (kDepth > 0) wait(ring().prepared(start.stage), start.parity);
      Slot slot;
      int last_stage = 0;
      Terms terms;
      uint64_t a = first_a;
      int query = warp * GpuSearchPlan::kWarpQueries;
#pragma unroll 1
      for (int left = scan_.steps; left > 0; --left) {
        Filter::Scores scores;
        slot = start;
        last_stage = start_product(scores, a, slot, left == 1);
        // Whatever can be is done before the wait, while the tensor cores work.
        if (left == scan_.steps) load_terms(terms, last_stage);
        Filter filter(states() + query, first_row);
        wgmma_wait<0>();
        pin(scores);
#pragma unroll
        for (int i = 0; i < kTileRows / 2; ++i) {
          scores[i] = terms[i / 4 * 2 + i % 2] - 2 * kChainRows * scores[i];
        }
        if (filter.finds_any(scores)) [[unlikely]] {
          filter.collect(scores, scan_.problem,
                         scan_.problem.list(first_query_ + query_of(query), list),
                         scan_.round.seeds);
          // Loading the terms again lets the call above have their registers.
          load_terms(terms, last_stage);
        }
        query += step_stride();
        a += descriptor_step(step_stride() * kBlockBytes);
      }
      ptx::mbarrier_arrive(ring().empty(last_stage));
      start = slot;
    });
    for_own_queries(warp, [&](int query) {
      if (first_query_ + query_of(query) < scan_.problem.queries.count) {
        scan_.problem.size(first_query_ + query_of(query), list) = states()[query].count;
      }
    });
  }

 protected:
  static constexpr int kStageDepth = kDepth > 0 ? kDepth : kBlockBytes / kDepthBytes;
  using Terms = uint32_t[kTileRows / 4];

  /// The query that a state belongs to, counted within the block's group.
  __device__ static int query_of(int state) { return kTakesTurns ? state % kStepQueries : state; }

  /// Shares a warp's queries among its lanes.
  template <class Function>
  __device__ __forceinline__ void for_own_queries(int warp, const Function& function) const {
    constexpr int kWarpQueries = GpuSearchPlan::kWarpQueries;
    int query = warp * kWarpQueries + lane() % kWarpQueries + lane() / kWarpQueries * step_stride();
#pragma unroll 1
    for (; query < scan_.steps * step_stride(); query += 2 * step_stride()) function(query);
    __syncwarp();
  }

  __device__ __forceinline__ void start_queries(int warp) const {
    wait(queries_full(), 0);
    for_own_queries(warp, [&](int query) {
      int count = 0;
#pragma unroll 1
      for (int byte = 0; byte < span(); byte += kBlockBytes) {
        count += count_row(queries_at(byte, 0), query_of(query));
      }
      states()[query] =
          QueryState::starting(scan_.problem, scan_.round, first_query_ + query_of(query), count);
    });
  }

  /// Starts multiplying 64 queries by a tile, moves `slot` past the tile, and returns its last
  /// stage. With `frees`, which is for the warpgroup's last 64 queries, the earlier stages are
  /// freed on the way. So a tile need not fit in the ring if the warpgroup has no more than 64.
  __device__ __forceinline__ int start_product(Filter::Scores& sums, uint64_t a, Slot& slot,
                                               bool frees) const {
    int previous = 0;
    begin_sums(sums);
#pragma unroll 1
    for (int byte = 0; byte < span(); byte += kBlockBytes, ring().advance(slot)) {
      const uint64_t b = describe_operand(shared_address(shared_)) +
                         descriptor_step(slot.stage * ScanLayout::kStageBytes);
      if constexpr (kDepth == 0) wait(ring().prepared(slot.stage), slot.parity);
      wgmma_fence();
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const uint64_t rows = a + plane * descriptor_step(scan_.group_queries * span());
#pragma unroll
        for (int i = 0; i < kStageDepth; ++i) {
          wgmma<AndPopcount>(sums, rows + 2 * i, b + 2 * i, byte > 0 || plane > 0 || i > 0);
        }
      }
      wgmma_commit();
      if (byte > 0) {
        wgmma_wait<1>();
        if (frees) ptx::mbarrier_arrive(ring().empty(previous));
      }
      previous = slot.stage;
      a += descriptor_step(scan_.group_queries * kBlockBytes);
    }
    return previous;
  }

  __device__ __forceinline__ void load_terms(Terms& terms, int stage) const {
    const auto* from = reinterpret_cast<const Pack<uint32_t, 4>*>(terms_in(stage, lane() % 4));
#pragma unroll
    for (int i = 0; i < kTileRows / 16; ++i) {
      const Pack<uint32_t, 4> four = from[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) terms[4 * i + j] = four.values[j];
    }
  }

  /// The set bits in a swizzled row.
  __device__ __forceinline__ static int count_row(const char* rows, int row) {
    int count = 0;
#pragma unroll
    for (int byte = 0; byte < kStageDepth * kDepthBytes; byte += 16) {
      const uint4 words = *reinterpret_cast<const uint4*>(rows + swizzled(row, byte));
      // A carry-save adder saves one of four counts, which are the slowest instruction here.
      const uint32_t twos = (words.x & words.y) | (words.z & (words.x | words.y));
      count += __popc(words.x ^ words.y ^ words.z) + 2 * __popc(twos) + __popc(words.w);
    }
    return count;
  }

  /// The same for the code that is `skipped` rows after a counting thread's first, a multiple of 8.
  /// All those are swizzled alike, and sharing their addresses leaves registers for several loads.
  __device__ __forceinline__ int count_own_row(int stage, int skipped) const {
    static_assert(kCountingThreads % 8 == 0);
    return count_row(codes_in(stage) + skipped * kBlockBytes,
                     (threadIdx.x - kWarpSize) % kWarpgroupThreads);
  }

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ int span() const { return kDepth > 0 ? kBlockBytes : scan_.span_bytes; }
  __device__ int step_stride() const { return scan_.warpgroups * kStepQueries; }
  __device__ char* codes_in(int stage) const { return shared_ + stage * ScanLayout::kStageBytes; }
  __device__ char* queries_at(int byte, int query) const {
    return shared_ + scan_.layout.queries_offset + byte * scan_.group_queries + query * kBlockBytes;
  }
  /// The terms that the lanes with lane % 4 == quarter need, in the order of their scores.
  __device__ uint32_t* terms_in(int stage, int quarter) const {
    return reinterpret_cast<uint32_t*>(shared_ + scan_.layout.terms_offset) +
           (4 * stage + quarter) * ScanLayout::kTermPitch;
  }
  __device__ QueryState* states() const {
    return reinterpret_cast<QueryState*>(shared_ + scan_.layout.states_offset);
  }
  __device__ uint64_t* queries_full() const {
    return reinterpret_cast<uint64_t*>(shared_ + scan_.layout.barriers_offset);
  }
  __device__ Ring<3> ring() const { return {queries_full() + 1, scan_.layout.stages}; }

  char* shared_;
  const Scan& scan_;
  int worker_;
  int first_query_;
};

template <class Block>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    scan_kernel(const __grid_constant__ Scan scan) {
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) char shared[];
  const Block block(shared, scan);
  block.set_up();
  gpu::follow_previous_kernel();

  const int warp = __shfl_sync(gpu::kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp >= 4) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    block.multiply_and_filter(warp - 4);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp > 0) {
      block.count_bits();
    } else if (elect_one()) {
      block.load();
    }
  }
}

/// `query_rows` is the height of the queries' boxes, and `digits` the rows of the product that one
/// query takes.
inline Scan describe_scan(const SearchProblem& problem, const SearchRound& round,
                          const GpuSearchPlan& plan, int query_rows, int digits) {
  const int group_rows = plan.group_queries * digits;
  const int warpgroups = group_rows > kStepQueries ? 2 : plan.worker_lists;
  const int box_bytes = smaller<int64_t>(round_up(problem.codes.length, 16), kBlockBytes);
  return {.queries = describe_matrix(problem.queries, query_rows),
          .codes = describe_matrix(problem.codes, kTileRows, box_bytes),
          .problem = problem,
          .round = round,
          .layout = plan.layout,
          .group_queries = group_rows,
          .groups = static_cast<int>(ceil_div(problem.queries.count, plan.group_queries)),
          .warpgroups = warpgroups,
          .steps = group_rows * plan.worker_lists / (warpgroups * kStepQueries),
          .span_bytes = static_cast<int>(round_up(problem.codes.length, kBlockBytes)),
          .box_bytes = box_bytes,
          .takes_turns = plan.worker_lists == 2};
}

template <class Block>
void launch_scan(const Scan& scan, const Queue& queue) {
  const gpu::Grid grid{.blocks = int64_t{scan.groups} * scan.round.workers,
                       .threads = (1 + scan.warpgroups) * kWarpgroupThreads,
                       .shared_bytes = scan.layout.shared_bytes};
  constexpr auto kKernel = scan_kernel<Block>;
  gpu::allow_all_shared_memory<kKernel>(queue.caps);
  gpu::launch(kKernel, gpu::starting_early(grid, queue), queue.stream, scan);
}

}  // namespace rabbet::detail::sm90
