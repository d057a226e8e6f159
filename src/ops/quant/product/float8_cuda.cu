// The float8 product for any GPU from sm_80. mma.sync has float8 in hardware on sm_89 and sm_120.
// The others multiply in float16, which holds every float8 exactly. ptxas would do that by itself
// for sm_90 and sm_100, but with an addition after every instruction.
#include "cuda/float8.cuh"
#include "ops/quant/product/kernels.h"
#include "product/portable.cuh"

namespace rabbet::detail::gpu {
namespace {

// cmake/Cuda.cmake compiles sm_120's code from compute_89 too.
#if __CUDA_ARCH__ == 890

struct Float8Mma {
  using Sum = float;
  /// sm_89's instruction keeps only about 14 bits of a sum, as Hopper's wgmma does.
  static constexpr bool kSumsLoosely = true;
  static constexpr bool kIsRoutine = false;

  __device__ static void mma(uint32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
};

#else

struct Float8Mma {
  using Sum = float;
  static constexpr bool kSumsLoosely = false;
  static constexpr bool kIsRoutine = false;

  /// The terms of a sum may come in any order, as long as a and b agree on it.
  __device__ static void mma(uint32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    half_mma(d, widen_float8(a[0]), widen_float8(a[1]), widen_float8(b0));
    half_mma(d, widen_float8(a[2]), widen_float8(a[3]), widen_float8(b1));
  }
};

#endif

}  // namespace

void float8_product(const Product& product, const AnyScheduler& scheduler,
                    const Float8Epilogue& epilogue, const Queue& queue) {
  if constexpr (kBuiltForHopper) {
    if (product.plan.path == ProductPath::kHopper) {
      return sm90::float8_product(product, scheduler, epilogue, queue);
    }
  }
  run_product<Float8Mma>(product, scheduler, Promotion{}, epilogue, queue);
}

void block_float8_product(const Product& product, const AnyScheduler& scheduler,
                          const BlockScales& scales, const Float8Epilogue& epilogue,
                          const Queue& queue) {
  if constexpr (kBuiltForHopper) {
    if (product.plan.path == ProductPath::kHopper) {
      return sm90::block_float8_product(product, scheduler, scales, epilogue, queue);
    }
  }
  run_product<Float8Mma>(product, scheduler, scales, epilogue, queue);
}

}  // namespace rabbet::detail::gpu
