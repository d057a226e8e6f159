// The float8 product for any GPU from sm_80, whose tensor cores take float16, which holds every
// float8 exactly.
#include "ops/quant/product/kernels.h"
#include "product/portable.cuh"

namespace rabbet::detail::gpu {
namespace {

struct Float8Mma {
  /// The terms of a sum may come in any order, as long as a and b agree on it.
  __device__ static void mma(uint32_t (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    half_mma(d, a[0], a[1], b0);
    half_mma(d, a[2], a[3], b1);
  }

 private:
  /// Bytes 1 and 3 as two float16.
  __device__ static uint32_t odd_bytes(uint32_t bytes) {
    constexpr uint32_t kSigns = 0x80008000;
    const uint32_t magnitudes = bytes & 0x7f007f00;
    const uint32_t nans = (magnitudes + 0x01000100) & kSigns;
    uint32_t halves = (bytes & kSigns) | (magnitudes | nans) >> 1;
    // Moving the fields leaves each value 256 times too small, since the exponents' biases differ.
    asm("mul.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5c005c00));
    return halves;
  }

  __device__ static void half_mma(uint32_t (&d)[4], uint32_t upper, uint32_t lower, uint32_t b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(odd_bytes(upper << 8)), "r"(odd_bytes(lower << 8)), "r"(odd_bytes(upper)),
          "r"(odd_bytes(lower)), "r"(odd_bytes(b << 8)), "r"(odd_bytes(b)));
  }
};

/// The converted operands leave registers for a tile of only this width.
constexpr int kWide = 64;

}  // namespace

void float8_product(const Product& product, const AnyScheduler& scheduler,
                    const Float8Epilogue& epilogue, const Queue& queue) {
  if constexpr (kBuiltForHopper) {
    if (product.plan.path == ProductPath::kHopper) {
      return sm90::float8_product(product, scheduler, epilogue, queue);
    }
  }
  std::visit(
      [&](const auto& tiles) {
        run_product<Float8Mma, kWide>(product, tiles, NoHook{}, epilogue, queue);
      },
      scheduler);
}

void block_float8_product(const Product& product, const AnyScheduler& scheduler,
                          const BlockScales& scales, const Float8Epilogue& epilogue,
                          const Queue& queue) {
  if constexpr (kBuiltForHopper) {
    if (product.plan.path == ProductPath::kHopper) {
      return sm90::block_float8_product(product, scheduler, scales, epilogue, queue);
    }
  }
  std::visit(
      [&](const auto& tiles) {
        run_product<Float8Mma, kWide>(product, tiles, scales, epilogue, queue);
      },
      scheduler);
}

}  // namespace rabbet::detail::gpu
