// The float8 product for any GPU from sm_80. mma.sync has float8 in hardware on sm_89 and sm_120.
// The others multiply in float16, which holds every float8 exactly. ptxas would do that by itself
// for sm_90 and sm_100, but with an addition after every instruction.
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

/// Four float8 as four float16.
__device__ __forceinline__ uint2 widen(uint32_t bytes) {
  uint2 halves;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(bytes));
#else
  constexpr uint32_t kTops = 0x80808080;
  // Only a NaN's magnitude carries into the top bit, which becomes the fifth of the exponent.
  const uint32_t carried = (bytes & ~kTops) + 0x01010101;
  const uint32_t magnitudes = (carried & kTops) | (bytes & ~kTops);
  const uint32_t high_bytes = (bytes & kTops) | (magnitudes >> 1 & ~kTops);
  const uint32_t low_bytes = bytes << 7 & kTops;
  halves = {__byte_perm(low_bytes, high_bytes, 0x5140), __byte_perm(low_bytes, high_bytes, 0x7362)};
  // Moving the fields leaves each value 256 times too small, since the exponents' biases differ.
  asm("mul.f16x2 %0, %0, %1;" : "+r"(halves.x) : "r"(0x5c005c00));
  asm("mul.f16x2 %0, %0, %1;" : "+r"(halves.y) : "r"(0x5c005c00));
#endif
  return halves;
}

struct Float8Mma {
  using Sum = float;
  static constexpr bool kSumsLoosely = false;
  static constexpr bool kIsRoutine = false;

  /// The terms of a sum may come in any order, as long as a and b agree on it.
  __device__ static void mma(uint32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    half_mma(d, widen(a[0]), widen(a[1]), widen(b0));
    half_mma(d, widen(a[2]), widen(a[3]), widen(b1));
  }

 private:
  __device__ static void half_mma(uint32_t (&d)[4], uint2 upper, uint2 lower, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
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
