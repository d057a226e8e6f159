// The int8 product for any GPU from sm_80.
#include "ops/quant/product/kernels.h"
#include "product/portable.cuh"
#include "product/row_sums.cuh"

namespace rabbet::detail::gpu {
namespace {

constexpr int kThreads = 256;

struct Int8Mma {
  using Sum = uint32_t;
  static constexpr bool kSumsLoosely = false;
  static constexpr bool kIsRoutine = false;
  __device__ static void mma(uint32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
};

__global__ void __launch_bounds__(kThreads) row_sums_kernel(RowSumsProblem problem, int team) {
  if (global_thread() == 0 && problem.constant != nullptr) *problem.constant = problem.value;
  const int64_t n = global_thread() / team;
  const int32_t sum = sum_row(problem.b, n, team, [](uint32_t word) {
    return __dp4a(static_cast<int>(word), 0x01010101, 0);
  });
  if (n < problem.b.count && threadIdx.x % team == 0) problem.sums[n] = sum;
}

}  // namespace

void int8_product(const Product& product, const AnyScheduler& scheduler,
                  const Int8Epilogue& epilogue, const Queue& queue) {
  if constexpr (kBuiltForHopper) {
    if (product.plan.path == ProductPath::kHopper) {
      return sm90::int8_product(product, scheduler, epilogue, queue);
    }
  }
  run_product<Int8Mma, kRowMajorB>(product, scheduler, NoHook{}, epilogue, queue);
}

void int8_row_sums(const RowSumsProblem& problem, const Queue& queue) {
  const int team = team_for_rows(problem.b.length);
  launch(row_sums_kernel, {problem.b.count * team / kThreads + 1, kThreads}, queue.stream, problem,
         team);
}

}  // namespace rabbet::detail::gpu
