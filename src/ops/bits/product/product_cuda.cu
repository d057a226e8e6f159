// The 1-bit product for any GPU from sm_80.
#include "ops/bits/product/kernels.h"
#include "product/portable.cuh"

namespace rabbet::detail::gpu {
namespace {

struct BitMma {
  using Sum = uint32_t;
  static constexpr bool kSumsLoosely = false;
  static constexpr bool kIsRoutine = true;  // On sm_100 and sm_120.
  __device__ static void mma(uint32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
};

}  // namespace

void bit_product(const Product& product, const BitEpilogue& epilogue, const Queue& queue) {
  count_bits(product, std::visit([](const DistanceEpilogue& base) { return base; }, epilogue),
             queue);
  if constexpr (kBuiltForHopper) {
    if (product.plan.path == ProductPath::kHopper) {
      return sm90::bit_product(product, epilogue, queue);
    }
  }
  std::visit(
      [&](const auto& chosen) {
        run_product<BitMma>(product, AllTiles{}, NoHook{}, chosen, queue);
      },
      epilogue);
}

}  // namespace rabbet::detail::gpu
