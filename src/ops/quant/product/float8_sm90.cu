// The float8 product on Hopper.
#include "ops/quant/product/kernels.h"
#include "product/sm90.cuh"

namespace rabbet::detail::sm90 {
namespace {

struct Float8Mma {
  using Sum = float;
  static constexpr char kWgmma[] = "k32.f32.e4m3.e4m3";
  static constexpr char kSigns[] = ", 1, 1";
};

}  // namespace

void float8_product(const Product& product, const AnyScheduler& scheduler,
                    const Float8Epilogue& epilogue, const Queue& queue) {
  std::visit(
      [&](const auto& tiles) {
        run_product<Float8Mma, kFloat8Traits>(product, tiles, Promotion{}, epilogue, queue);
      },
      scheduler);
}

void block_float8_product(const Product& product, const AnyScheduler& scheduler,
                          const BlockScales& scales, const Float8Epilogue& epilogue,
                          const Queue& queue) {
  std::visit(
      [&](const auto& tiles) {
        run_product<Float8Mma, kBlockFloat8Traits>(product, tiles, scales, epilogue, queue);
      },
      scheduler);
}

}  // namespace rabbet::detail::sm90
