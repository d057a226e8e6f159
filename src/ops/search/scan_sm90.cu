// The scan on Hopper. A block is one worker for up to 512 queries, which stay in shared memory
// while tiles of 256 codes stream past, 128 bytes of each row to a stage. For a few queries that is
// bound by reading the codes, and for many by the tensor cores.
//
// Warp 0       One thread waits on empty[s], then has TMA fill stage s.
// Warps 1-3    Wait on full[s] and count the bits of its rows, so that the codes are read only
// once.
//              With a tile's last stage they leave its terms, and they arrive on counted[s].
// Warps 4-11   One or two warpgroups. For each 64 of their queries they run wgmma over the tile and
//              filter the result; one has the tensor cores while the other filters.
//
// distance = popcount(query) + popcount(code) - 2 popcount(query & code). The first is the query's
// offset, and the second is in the code's term, with its place in a chain and whether it is masked.
// So a score costs one multiply-add, and half of a three-way minimum. TMA reads zeros past the
// edges, which add to none of the three.
#include "cuda/overlap.cuh"
#include "cuda/tma.cuh"
#include "cuda/wgmma.cuh"
#include "ops/search/filter.cuh"

namespace rabbet::detail::sm90 {
namespace {

using gpu::kChainRows;
using gpu::kWarpSize;
using gpu::QueryState;

constexpr int kTileRows = ScanLayout::kTileRows;
constexpr int kStepQueries = ScanLayout::kStepQueries;
constexpr int kBlockBytes = ScanLayout::kBlockBytes;
constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kCountingThreads = 3 * kWarpSize;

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
  int group_queries;
  int groups;
  int warpgroups;
  int row_bytes;
};

/// A place in the ring of stages.
struct Slot {
  int stage = 0;
  uint32_t parity = 0;
};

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
      ptx::mbarrier_init(full(thread), 1);
      ptx::mbarrier_init(counted(thread), +kCountingThreads);
      ptx::mbarrier_init(empty(thread), scan_.warpgroups * kGroupThreads);
    } else if (thread == kWarpSize) {
      ptx::mbarrier_init(queries_full(), 1);
      prefetch_description(scan_.queries);
      prefetch_description(scan_.codes);
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
  }

  __device__ void load() const {
    const int query_bytes = round_up(scan_.row_bytes, kBlockBytes) * scan_.group_queries;
    expect(queries_full(), query_bytes);
    for (int byte = 0; byte < scan_.row_bytes; byte += kBlockBytes) {
      for (int query = 0; query < scan_.group_queries; query += kStepQueries) {
        load_box(queries_at(byte, query), scan_.queries, byte, first_query_ + query, queries_full(),
                 1);
      }
    }
    Slot slot;
    gpu::for_each_tile(scan_.round, worker_, kTileRows, [&](int first_row, int) {
      for (int byte = 0; byte < scan_.row_bytes; byte += kBlockBytes, advance(slot)) {
        wait(empty(slot.stage), slot.parity ^ 1);
        expect(full(slot.stage), ScanLayout::kStageBytes);
        load_box(codes_in(slot.stage), scan_.codes, byte, first_row, full(slot.stage), 1);
      }
    });
  }

  __device__ void count_bits() const {
    constexpr int kRowsEach = ceil_div(kTileRows, kCountingThreads);
    const int thread = threadIdx.x - kWarpSize;
    const SearchProblem& problem = scan_.problem;
    // The mask is read a tile ahead, or its latency would hold up the ring.
    uint8_t ahead[kRowsEach];
    const auto read_mask = [&](int first_row) {
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        const int64_t row = int64_t{first_row} + thread + i * kCountingThreads;
        ahead[i] = row < problem.codes.count;
        if (ahead[i] != 0 && problem.mask != nullptr) ahead[i] = problem.mask[row];
      }
    };
    bool started = false;
    Slot slot;
    gpu::for_each_tile(scan_.round, worker_, kTileRows, [&](int first_row, int next_row) {
      if (!started) read_mask(first_row);
      started = true;
      int counts[kRowsEach];
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i)
        counts[i] = ahead[i] != 0 ? 0 : gpu::kExcluded / kChainRows;
      read_mask(next_row);
#pragma unroll 1
      for (int byte = 0; byte < scan_.row_bytes; byte += kBlockBytes, advance(slot)) {
        wait(full(slot.stage), slot.parity);
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          const int row = thread + i * kCountingThreads;
          if (row >= kTileRows) continue;
          counts[i] += count_row(codes_in(slot.stage), row, scan_.row_bytes - byte);
          terms_in(slot.stage, row / 2 % 4)[row / 8 * 2 + row % 2] =
              counts[i] * kChainRows + Filter::place_of(row);
        }
        ptx::mbarrier_arrive(counted(slot.stage));
      }
    });
  }

  /// `warp` counts from the first that multiplies.
  __device__ void multiply_and_filter(int warp) const {
    const int warpgroup = warp / 4;
    start_queries(warp);
    if (warpgroup == 1) pass_turn(warpgroup);
    Slot start;
    gpu::for_each_tile(scan_.round, worker_, kTileRows, [&](int first_row, int) {
      Slot slot;
      int last_stage = 0;
      Terms terms;
#pragma unroll 1
      for (int step = warpgroup * kStepQueries; step < scan_.group_queries; step += step_stride()) {
        const int query = step + warp % 4 * GpuSearchPlan::kWarpQueries;
        Filter::Scores scores;
        slot = start;
        last_stage = start_product(scores, step, warpgroup, slot);
        if (step < step_stride()) load_terms(terms, last_stage);
        Filter filter(states() + query, first_row);
        wgmma_wait<0>();
        pin(scores);
#pragma unroll
        for (int i = 0; i < kTileRows / 2; ++i) {
          scores[i] = terms[i / 4 * 2 + i % 2] - 2 * kChainRows * scores[i];
        }
        if (filter.finds_any(scores)) {
          filter.collect(scores, scan_.problem, scan_.problem.list(first_query_ + query, worker_),
                         scan_.round.seeds);
          // Loading them again leaves their registers to the call above.
          load_terms(terms, last_stage);
        }
      }
      ptx::mbarrier_arrive(empty(last_stage));
      start = slot;
    });
    if (warpgroup == 0) await_turn(warpgroup);
    for_own_queries(warp, [&](int query) {
      if (first_query_ + query < scan_.problem.queries.count) {
        scan_.problem.size(first_query_ + query, worker_) = states()[query].count;
      }
    });
  }

 private:
  using Terms = uint32_t[kTileRows / 4];

  /// Shares a warp's queries among its lanes.
  template <class Function>
  __device__ __forceinline__ void for_own_queries(int warp, const Function& function) const {
    constexpr int kWarpQueries = GpuSearchPlan::kWarpQueries;
    int query = warp * kWarpQueries + lane() % kWarpQueries + lane() / kWarpQueries * step_stride();
#pragma unroll 1
    for (; query < scan_.group_queries; query += 2 * step_stride()) function(query);
    __syncwarp();
  }

  __device__ __forceinline__ void start_queries(int warp) const {
    wait(queries_full(), 0);
    for_own_queries(warp, [&](int query) {
      int count = 0;
#pragma unroll 1
      for (int byte = 0; byte < scan_.row_bytes; byte += kBlockBytes) {
        count += count_row(queries_at(byte, 0), query, scan_.row_bytes - byte);
      }
      states()[query] =
          QueryState::starting(scan_.problem, scan_.round, first_query_ + query, count);
    });
  }

  /// Starts 64 queries times a tile, moves `slot` past it, and returns its last stage. The
  /// warpgroup's last step frees the others, so a tile need not fit in the ring if it has only one.
  __device__ __forceinline__ int start_product(Filter::Scores& sums, int step, int warpgroup,
                                               Slot& slot) const {
    const bool frees = step + step_stride() >= scan_.group_queries;
    int previous = 0;
    await_turn(warpgroup);
#pragma unroll 1
    for (int byte = 0; byte < scan_.row_bytes; byte += kBlockBytes, advance(slot)) {
      const uint64_t a = describe_operand(shared_address(queries_at(byte, step)));
      const uint64_t b = describe_operand(shared_address(codes_in(slot.stage)));
      if (step < step_stride()) {
        wait(full(slot.stage), slot.parity);
        wait(counted(slot.stage), slot.parity);
      }
      const int left = scan_.row_bytes - byte;
      if (left > 64) {
        multiply<4>(sums, a, b, byte > 0);
      } else {
        multiply<2>(sums, a, b, byte > 0);
      }
      if (byte == 0) {
        pass_turn(warpgroup);
      } else {
        wgmma_wait<1>();
        if (frees) ptx::mbarrier_arrive(empty(previous));
      }
      previous = slot.stage;
    }
    return previous;
  }

  template <int kCount>
  __device__ __forceinline__ static void multiply(Filter::Scores& sums, uint64_t a, uint64_t b,
                                                  bool accumulates) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      wgmma<AndPopcount>(sums, a + 2 * i, b + 2 * i, accumulates || i > 0);
    }
    wgmma_commit();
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

  /// The set bits in a swizzled row, of which `bytes` or more matter.
  __device__ __forceinline__ static int count_row(const char* rows, int row, int bytes) {
    int count = 0;
#pragma unroll
    for (int half = 0; half < kBlockBytes; half += kBlockBytes / 2) {
      if (half >= bytes) break;
#pragma unroll
      for (int byte = half; byte < half + kBlockBytes / 2; byte += 16) {
        const uint4 words = *reinterpret_cast<const uint4*>(rows + swizzled(row, byte));
        // A carry-save adder saves one of four counts, which are the slowest instruction here.
        const uint32_t twos = (words.x & words.y) | (words.z & (words.x | words.y));
        count += __popc(words.x ^ words.y ^ words.z) + 2 * __popc(twos) + __popc(words.w);
      }
    }
    return count;
  }

  // Left to themselves the warpgroups may fall into step, and leave the tensor cores idle together.
  __device__ __forceinline__ void await_turn(int warpgroup) const {
    if (scan_.warpgroups == 1) return;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(2 * kGroupThreads) : "memory");
  }
  __device__ __forceinline__ void pass_turn(int warpgroup) const {
    if (scan_.warpgroups == 1) return;
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup), "n"(2 * kGroupThreads) : "memory");
  }

  __device__ static void expect(uint64_t* barrier, int bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                   bytes);
  }
  __device__ void advance(Slot& slot) const {
    const bool wraps = slot.stage + 1 == scan_.layout.stages;
    slot = {wraps ? 0 : slot.stage + 1, slot.parity ^ wraps};
  }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ int step_stride() const { return scan_.warpgroups * kStepQueries; }
  __device__ char* codes_in(int stage) const { return shared_ + stage * ScanLayout::kStageBytes; }
  __device__ char* queries_at(int byte, int query) const {
    return shared_ + scan_.layout.queries_offset + byte * scan_.group_queries + query * kBlockBytes;
  }
  /// Those of the lanes with this lane % 4, in the order of their scores.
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
  __device__ uint64_t* full(int stage) const { return queries_full() + 1 + 3 * stage; }
  __device__ uint64_t* counted(int stage) const { return full(stage) + 1; }
  __device__ uint64_t* empty(int stage) const { return full(stage) + 2; }

  char* shared_;
  const Scan& scan_;
  int worker_;
  int first_query_;
};

__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    scan_kernel(const __grid_constant__ Scan scan) {
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) char shared[];
  const ScanBlock block(shared, scan);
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

}  // namespace

void scan(const SearchProblem& problem, const SearchRound& round, const GpuSearchPlan& plan,
          const Queue& queue) {
  const Scan scan{.queries = describe_matrix(problem.queries, kStepQueries),
                  .codes = describe_matrix(problem.codes, kTileRows),
                  .problem = problem,
                  .round = round,
                  .layout = plan.layout,
                  .group_queries = plan.group_queries,
                  .groups = static_cast<int>(ceil_div(problem.queries.count, plan.group_queries)),
                  .warpgroups = plan.group_queries > kStepQueries ? 2 : 1,
                  .row_bytes = static_cast<int>(problem.codes.length)};
  if (round.first) {
    gpu::check_cuda(cudaFuncSetAttribute(scan_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         ScanLayout::kMaxSharedBytes),
                    "reserve shared memory");
  }
  const gpu::Grid grid{.blocks = int64_t{scan.groups} * round.workers,
                       .threads = (1 + scan.warpgroups) * kGroupThreads,
                       .shared_bytes = plan.layout.shared_bytes};
  gpu::launch(scan_kernel, gpu::starting_early(grid, queue), queue.stream, scan);
}

}  // namespace rabbet::detail::sm90
