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
  static constexpr int kRows = kVectorBytes == 64 ? 8 : kVectorBytes == 32 ? 6 : 4;
  static constexpr int kVectors = kVectorBytes == 16 && kVectorRegisters == 32 ? 4 : 2;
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
    // With an intrinsic, GCC 12 moves the sums between registers, and spills some, at each step.
#if defined(__FMA__)
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__aarch64__)
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
#else
    sum = bit_cast<Words>(bit_cast<Floats>(a) * bit_cast<Floats>(b) + bit_cast<Floats>(sum));
#endif
    return sum;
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
