// The float8 product on Hopper.
#include "ops/quant/product/kernels.h"
#include "product/sm90.cuh"

namespace rabbet::detail::sm90 {
namespace {

/// The tensor cores keep only about 14 bits of a float8 sum, which a long sum of one sign outgrows,
/// so the main loop adds each step to float32 totals.
struct Float8Mma {
  static constexpr char kWgmma[] = "k32.f32.e4m3.e4m3";
  static constexpr char kSigns[] = ", 1, 1";
  static constexpr ProductKind kKind = ProductKind::kFloat8;
};

}  // namespace

void float8_product(const Product& product, const Float8Epilogue& epilogue, const Queue& queue) {
  run_product<Float8Mma>(product, epilogue, queue);
}

}  // namespace rabbet::detail::sm90
