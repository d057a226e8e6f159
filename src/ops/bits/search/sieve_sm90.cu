// Every other search on Hopper. The ring, the product and the warps' roles are those of
// scan_sm90.cuh, but the counting warps leave a Sieve's terms, and the warpgroups end in one.
#include "ops/bits/search/scan_sm90.cuh"
#include "ops/bits/search/sieve.cuh"

namespace rabbet::detail::sm90 {
namespace {

/// A thread's two rows of the product are this far apart.
constexpr int kDigitRows = 8;

/// Asks L2 for some rows of an array, if there is one. The instruction takes only whole pieces.
template <class T>
__device__ __forceinline__ void prefetch_rows(const T* array, int first_row, int rows) {
  const uint64_t begin = (reinterpret_cast<uint64_t>(array + first_row) + 15) / 16 * 16;
  const uint64_t end = reinterpret_cast<uint64_t>(array + first_row + rows) / 16 * 16;
  if (array == nullptr || end <= begin) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin),
               "r"(static_cast<uint32_t>(end - begin)));
}

template <class Score, int kDepth>
class SieveBlock : public ScanBlock<kDepth, false, Score::kDigitPlanes> {
  using Base = ScanBlock<kDepth, false, Score::kDigitPlanes>;
  using Base::count_row, Base::first_query_, Base::lane, Base::queries_at, Base::queries_full,
      Base::ring, Base::scan_, Base::shared_, Base::span, Base::step_stride, Base::worker_;

  using Sieve = gpu::Sieve<Score, kTileRows / 64>;
  using Terms = typename Sieve::Terms;
  using Queries = typename Sieve::Queries;
  static_assert(sizeof(Terms::of[0][0]) == ScanLayout::kTermPitch * sizeof(int32_t));

 public:
  using Base::Base;

  __device__ void load() const {
    if constexpr (Terms::kEstimates) {
      load_planes();
    } else {
      Base::load_queries();
    }
    // The counting warps read the rows' details some tiles later, and then find them in L2.
    const SearchProblem& problem = scan_.problem;
    Base::load_codes([&](int first_row) {
      const int rows = smaller(static_cast<int>(problem.codes.count) - first_row, kTileRows);
      if constexpr (Terms::kEstimates) {
        prefetch_rows(problem.options.factors, first_row, rows);
        prefetch_rows(problem.options.row_tags, first_row, rows);
      } else {
        prefetch_rows(problem.mask, first_row, rows);
      }
    });
  }

  __device__ void count_bits() const {
    constexpr int kRowsEach = ceil_div(kTileRows, kCountingThreads);
    const unsigned thread = (threadIdx.x - kWarpSize) % kWarpgroupThreads;
    const auto has_row = [&](int i) {
      return i + 1 < kRowsEach || thread + i * kCountingThreads < kTileRows;
    };
    Slot slot;
    gpu::for_each_tile<int>(scan_.round, worker_, kTileRows, [&](int first_row, int) {
      typename Terms::Details details[kRowsEach];
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        details[i] = Terms::read(scan_.problem, first_row + thread + i * kCountingThreads);
      }
      int ones[kRowsEach] = {};
#pragma unroll 1
      for (int byte = 0; byte < span(); byte += kBlockBytes, ring().advance(slot)) {
        ring().await_full(slot);
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          if (has_row(i)) ones[i] += Base::count_own_row(slot.stage, i * kCountingThreads);
          // CUDA 12's ptxas would otherwise interleave the rows, and spill.
          if constexpr (__CUDACC_VER_MAJOR__ < 13) __syncwarp();
        }
        if (byte + kBlockBytes == span()) {
          Terms& terms = terms_in(slot.stage);
#pragma unroll
          for (int i = 0; i < kRowsEach; ++i) {
            if (has_row(i))
              terms.set(thread, scan_.problem.measure(), ones[i], details[i], i * kCountingThreads);
          }
        }
        ptx::mbarrier_arrive(ring().prepared(slot.stage));
      }
    });
  }

  __device__ void multiply_and_filter(int warp) const {
    const SearchProblem& problem = scan_.problem;
    const bool takes_turns = kDepth > 0 && scan_.takes_turns;
    const int turn = takes_turns ? warp / 4 : 0;
    const int list = takes_turns ? 2 * worker_ + turn : worker_;
    const int own_row = (warp - 4 * turn) * GpuSearchPlan::kWarpQueries;
    start_queries(own_row, turn);
    const uint64_t first_a =
        describe_operand(shared_address(queries_at(0, (warp / 4 - turn) * kStepQueries)));
    // A warp with no query must still take its part in the warpgroup's product.
    const bool sifts = first_query_of(own_row) < problem.queries.count;
    bool skips = turn == 0;
    Slot start;
    gpu::for_each_tile<int>(scan_.round, worker_, kTileRows, [&](int first_row, int next_row) {
      skips = !skips;
      if (takes_turns && skips) return ring().advance(start);
      if constexpr (kDepth > 0) wait(ring().prepared(start.stage), start.parity);
      Slot slot;
      int last_stage = 0;
      uint64_t a = first_a;
      int row = own_row;
#pragma unroll 1
      for (int left = scan_.steps; left > 0; --left) {
        typename Sieve::Sums sums;
        slot = start;
        last_stage = Base::start_product(sums, a, slot, left == 1);
        const typename Sieve::Tile tile(terms_in(last_stage), first_row);
        Sieve sieve(problem, queries_of(row, turn), tile, sums, first_query_of(row));
        sieve.prefetch(next_row);
        wgmma_wait<0>();
        pin(sums);
        if (sifts) sieve.sift(list, scan_.round.seeds);
        row += step_stride();
        a += descriptor_step(step_stride() * kBlockBytes);
      }
      ptx::mbarrier_arrive(ring().empty(last_stage));
      start = slot;
    });
#pragma unroll 1
    for (int row = own_row; row < scan_.group_queries; row += step_stride()) {
      queries_of(row, turn).finish(problem, first_query_of(row), list);
    }
  }

 private:
  /// A box may run on into a query's next plane. Those bytes meet only zeros in the codes.
  __device__ void load_planes() const {
    const int plane_bytes = scan_.problem.codes.length;
    expect_bytes(queries_full(), Score::kDigitPlanes * span() * scan_.group_queries);
#pragma unroll 1
    for (int row = 0; row < scan_.group_queries; row += kDigitRows) {
      const int digit = row / kDigitRows % Score::kDigits;
      const int query = first_query_of(row - digit * kDigitRows);
      for (int plane = 0; plane < Score::kDigitPlanes; ++plane) {
        const int start = (digit * Score::kDigitPlanes + plane) * plane_bytes;
#pragma unroll 1
        for (int byte = 0; byte < span(); byte += kBlockBytes) {
          load_box(queries_at(plane * span() + byte, row), scan_.queries, start + byte, query,
                   queries_full(), 1);
        }
      }
    }
  }

  __device__ __forceinline__ void start_queries(int own_row, int turn) const {
    wait(queries_full(), 0);
#pragma unroll 1
    for (int row = own_row; row < scan_.group_queries; row += step_stride()) {
      if (lane() >= Sieve::kQueries) continue;
      int ones = 0;
#pragma unroll 1
      for (int byte = 0; byte < span() && !Terms::kEstimates; byte += kBlockBytes) {
        ones += count_row(queries_at(byte, 0), row + lane());
      }
      queries_of(row, turn).start(scan_.problem, scan_.round, first_query_of(row), ones);
    }
    __syncwarp();
  }

  /// `row` is a warp's first row of the product, counted within the block's group. `turn` is 1 in
  /// the second of two warpgroups that take turns, and otherwise 0.
  __device__ int first_query_of(unsigned row) const {
    return (first_query_ + row) / Score::kDigits;
  }
  __device__ Queries& queries_of(unsigned row, int turn) const {
    return reinterpret_cast<Queries*>(Base::states())[row / GpuSearchPlan::kWarpQueries + 4 * turn];
  }
  __device__ Terms& terms_in(int stage) const {
    return reinterpret_cast<Terms*>(shared_ + scan_.layout.terms_offset)[stage];
  }
};

template <class Score>
void launch_sieve(const SearchProblem& problem, const SearchRound& round, const GpuSearchPlan& plan,
                  const Queue& queue) {
  const Scan scan = describe_scan(problem, round, plan,
                                  Score::kDigits == 1 ? kStepQueries : kDigitRows, Score::kDigits);
  if (scan.span_bytes > kBlockBytes) return launch_scan<SieveBlock<Score, 0>>(scan, queue);
  if (scan.box_bytes > 2 * kDepthBytes) return launch_scan<SieveBlock<Score, 4>>(scan, queue);
  launch_scan<SieveBlock<Score, 2>>(scan, queue);
}

}  // namespace

void sieve(const SearchProblem& problem, const SearchRound& round, const GpuSearchPlan& plan,
           const Queue& queue) {
  if (problem.measure() == Measure::kEstimate) {
    return launch_sieve<Estimate>(problem, round, plan, queue);
  }
  launch_sieve<Overlap>(problem, round, plan, queue);
}

}  // namespace rabbet::detail::sm90
