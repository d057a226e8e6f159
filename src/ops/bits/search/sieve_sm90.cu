// Every other search on Hopper. The ring, the product and the warps' roles are those of
// scan_sm90.cuh, but the counting warps leave a Sieve's terms, and the warpgroups end in one.
#include "ops/bits/search/scan_sm90.cuh"
#include "ops/bits/search/sieve.cuh"

namespace rabbet::detail::sm90 {
namespace {

/// A thread's two rows of the product are this far apart.
constexpr int kDigitRows = 8;

template <class Score, int kDepth>
class SieveBlock : public ScanBlock<kDepth, false, Score::kDigitPlanes> {
  using Base = ScanBlock<kDepth, false, Score::kDigitPlanes>;
  using Base::codes_in, Base::count_row, Base::first_query_, Base::lane, Base::queries_at,
      Base::queries_full, Base::ring, Base::scan_, Base::shared_, Base::span, Base::step_stride,
      Base::worker_;

  using Sieve = gpu::Sieve<Score, kTileRows / 64>;
  using Terms = typename Sieve::Terms;
  using Queries = typename Sieve::Queries;
  static_assert(sizeof(Terms::of[0][0]) == ScanLayout::kTermPitch * sizeof(int32_t));

 public:
  using Base::Base;

  /// A box may run on into a query's next plane. Those bytes meet only zeros in the codes.
  __device__ void load() const {
    if constexpr (Score::kDigits == 1) return Base::load();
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
    Base::load_codes();
  }

  __device__ void count_bits() const {
    constexpr int kRowsEach = ceil_div(kTileRows, kCountingThreads);
    const auto for_own_rows = [](const auto& function) {
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        const int row = threadIdx.x - kWarpSize + i * kCountingThreads;
        if (row < kTileRows) function(i, row);
      }
    };
    // These are read a tile ahead, or their latency would hold up the ring.
    typename Terms::Details ahead[kRowsEach];
    const auto read_details = [&](int first_row) {
      for_own_rows([&](int i, int row) { ahead[i] = Terms::read(scan_.problem, first_row + row); });
    };
    bool started = false;
    Slot slot;
    gpu::for_each_tile<int>(scan_.round, worker_, kTileRows, [&](int first_row, int next_row) {
      if (!started) read_details(first_row);
      started = true;
      int ones[kRowsEach] = {};
#pragma unroll 1
      for (int byte = 0; byte < span(); byte += kBlockBytes, ring().advance(slot)) {
        ring().await_full(slot);
        for_own_rows([&](int i, int row) { ones[i] += count_row(codes_in(slot.stage), row); });
        if (byte + kBlockBytes == span()) {
          Terms& terms = terms_in(slot.stage);
          for_own_rows([&](int i, int row) {
            terms.set_ones(row, scan_.problem.measure(), ones[i], terms.set_details(row, ahead[i]));
          });
        }
        ptx::mbarrier_arrive(ring().prepared(slot.stage));
      }
      read_details(next_row);
    });
  }

  __device__ void multiply_and_filter(int warp) const {
    const SearchProblem& problem = scan_.problem;
    const int own_row = warp * GpuSearchPlan::kWarpQueries;
    start_queries(own_row);
    const uint64_t first_a =
        describe_operand(shared_address(queries_at(0, warp / 4 * kStepQueries)));
    Slot start;
    gpu::for_each_tile<int>(scan_.round, worker_, kTileRows, [&](int first_row, int next_row) {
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
        Sieve sieve(problem, queries_of(row), terms_in(last_stage), sums, first_query_of(row),
                    first_row);
        sieve.prefetch(next_row);
        wgmma_wait<0>();
        pin(sums);
        sieve.sift(worker_, scan_.round.seeds);
        row += step_stride();
        a += descriptor_step(step_stride() * kBlockBytes);
      }
      ptx::mbarrier_arrive(ring().empty(last_stage));
      start = slot;
    });
#pragma unroll 1
    for (int row = own_row; row < scan_.group_queries; row += step_stride()) {
      queries_of(row).finish(problem, first_query_of(row), worker_);
    }
  }

 private:
  __device__ __forceinline__ void start_queries(int own_row) const {
    wait(queries_full(), 0);
#pragma unroll 1
    for (int row = own_row; row < scan_.group_queries; row += step_stride()) {
      if (lane() >= Sieve::kQueries) continue;
      int ones = 0;
#pragma unroll 1
      for (int byte = 0; byte < span() && !Terms::kEstimates; byte += kBlockBytes) {
        ones += count_row(queries_at(byte, 0), row + lane());
      }
      queries_of(row).start(scan_.problem, scan_.round, first_query_of(row), ones);
    }
    __syncwarp();
  }

  /// `row` is a warp's first row of the product, counted within the block's group.
  __device__ int first_query_of(unsigned row) const {
    return (first_query_ + row) / Score::kDigits;
  }
  __device__ Queries& queries_of(unsigned row) const {
    return reinterpret_cast<Queries*>(Base::states())[row / GpuSearchPlan::kWarpQueries];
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
