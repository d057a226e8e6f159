// The 1-bit product on Hopper, whose tensor cores count the bits of an AND and have no XOR.
#include "ops/bits/product/kernels.h"
#include "product/sm90.cuh"

namespace rabbet::detail::sm90 {
namespace {

struct BitMma : IntegerMma {
  static constexpr char kWgmma[] = "k256.s32.b1.b1.and.popc";
};

}  // namespace

void bit_product(const Product& product, const BitEpilogue& epilogue, const Queue& queue) {
  std::visit(
      [&](const auto& chosen) {
        run_product<BitMma, kBitTraits>(product, AllTiles{}, NoHook{}, chosen, queue);
      },
      epilogue);
}

}  // namespace rabbet::detail::sm90
