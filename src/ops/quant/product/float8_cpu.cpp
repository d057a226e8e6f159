// The float8 micro-kernel, which widens both operands to float32.
#include "ops/quant/product/kernels.h"
#include "product/cpu.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

/// A word is one float.
struct Float8Kernel {
  using Sum = float;
  using Floats = Vec<float>;
  static constexpr int kBytesPerWord = 1;
  static constexpr int kRows = kVectorBytes == 16 ? 4 : 6;
  static constexpr int kVectors = kVectorBytes == 64 ? 4 : 2;
  static constexpr int kMaxSteps = 1 << 20;
  static constexpr bool kBiased = false;

  static Words widen_a(const char* bytes) {
    using Ints = Vec<int32_t>;
#if defined(__AVX512F__)
    const auto codes = bit_cast<Ints>(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(bytes)));
#elif defined(__AVX2__)
    const auto codes =
        bit_cast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
#else
    const auto codes = __builtin_convertvector(load<Vec<uint8_t, kLanes<float> > >(bytes), Ints);
#endif
    const Ints magnitude = codes & 0x7f;
    const auto subnormal = bit_cast<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-9F);
    const Ints finite = magnitude < 8 ? subnormal : (magnitude << 20) + (120 << 23);
    return bit_cast<Words>(finite | (magnitude == 0x7f)) | bit_cast<Words>(codes & 0x80) << 24;
  }
  static Words widen_b(const char* bytes) { return widen_a(bytes); }
  static Words step(Words sum, Words a, Words b) {
    return bit_cast<Words>(
        multiply_add(bit_cast<Floats>(a), bit_cast<Floats>(b), bit_cast<Floats>(sum)));
  }
  static Words finish(Words sum) { return sum; }
};

}  // namespace

void float8_product(const Product& product, const AnyScheduler& scheduler,
                    const Float8Epilogue& epilogue, const Queue& /*queue*/) {
  CpuProduct<Float8Kernel>(product).run(scheduler, epilogue);
}

void block_float8_product(const Product& product, const AnyScheduler& scheduler,
                          const BlockScales& scales, const Float8Epilogue& epilogue,
                          const Queue& /*queue*/) {
  CpuProduct<Float8Kernel, BlockScales>(product, scales).run(scheduler, epilogue);
}

}  // namespace rabbet::detail::RABBET_TARGET
