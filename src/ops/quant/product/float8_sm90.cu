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

/// What is left of Float8Epilogue when the hook has applied the scales. The tensor cores wait while
/// a tile is converted, so two multiplications by 1 for each element would show.
struct BiasEpilogue {
  using Outputs = Float8Epilogue::Outputs;
  struct RowTerm {};
  using ColumnTerm = float;

  PerIndex<float> bias;

  __device__ RowTerm row(int64_t) const { return {}; }
  __device__ ColumnTerm column(int64_t n) const { return bias[n]; }

  template <class Out>
  __device__ Out apply(int32_t sum, RowTerm, ColumnTerm column) const {
    return static_cast<Out>(bit_cast<float>(sum) + column);
  }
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
        run_product<Float8Mma, kBlockFloat8Traits>(product, tiles, scales,
                                                   BiasEpilogue{epilogue.bias}, queue);
      },
      scheduler);
}

}  // namespace rabbet::detail::sm90
