// The 1-bit micro-kernels: each counts the bits in which two words differ.
#include "ops/bits/product/kernels.h"
#include "product/cpu.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

#if defined(__AVX512VPOPCNTDQ__)

struct BitKernel {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 4;
  static constexpr int kRows = 8;
  static constexpr int kVectors = 2;
  static constexpr int kMaxSteps = 1 << 20;
  static constexpr bool kBiased = false;

  static Words widen_a(const char* bytes) { return load<Words>(bytes); }
  static Words widen_b(const char* bytes) { return widen_a(bytes); }
  static Words step(Words sum, Words a, Words b) {
    // As one statement, so that the compiler needs a single spare register for all the sums.
    Words count;
    asm("vpxord %3, %2, %1\n\tvpopcntd %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(count)
        : "v"(a), "v"(b));
    return sum;
  }
  static Words finish(Words sum) { return sum; }
};

#else

/// Without a popcount of whole words, running sums are kept in bytes, and must be widened before
/// they wrap.
struct ByteSums {
  static constexpr bool kBiased = false;

  static Words finish(Words sum) {
#ifdef __aarch64__
    return bit_cast<Words>(vpaddlq_u16(vpaddlq_u8(bit_cast<uint8x16_t>(sum))));
#else
    const Words pairs = (sum & 0x00ff00ff) + (sum >> 8 & 0x00ff00ff);
    return (pairs & 0xffff) + (pairs >> 16);
#endif
  }
};

#if defined(__AVX2__)

/// Each nibble gets a byte of its own when the operands are widened, so that a step is only an
/// xor, a table look-up and an addition.
struct BitKernel : ByteSums {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 2;
  static constexpr int kRows = 5;
  static constexpr int kVectors = 2;
  static constexpr int kMaxSteps = 255 / 4;

  static Words widen_a(const char* bytes) {
    const auto wide = bit_cast<Words>(_mm256_cvtepu8_epi16(load<__m128i>(bytes)));
    return (wide | wide << 4) & 0x0f0f0f0f;
  }
  static Words widen_b(const char* bytes) { return widen_a(bytes); }
  static Words step(Words sum, Words a, Words b) {
    constexpr Words kNibbleCounts = {0x02010100, 0x03020201, 0x03020201, 0x04030302,
                                     0x02010100, 0x03020201, 0x03020201, 0x04030302};
    // As one statement, so that the compiler needs a single spare register for all ten sums.
    Words count;
    asm("vpxor %3, %2, %1\n\tvpshufb %1, %4, %1\n\tvpaddb %1, %0, %0"
        : "+x"(sum), "=&x"(count)
        : "x"(a), "x"(b), "x"(kNibbleCounts));
    return sum;
  }
};

#else

struct BitKernel : ByteSums {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 4;
  static constexpr int kRows = kVectorRegisters == 32 ? 4 : 3;
  static constexpr int kVectors = kVectorRegisters == 32 ? 4 : 2;
  static constexpr int kMaxSteps = 255 / 8;

  static Words widen_a(const char* bytes) { return load<Words>(bytes); }
  static Words widen_b(const char* bytes) { return widen_a(bytes); }
  static Words step(Words sum, Words a, Words b) {
#ifdef __aarch64__
    // As one statement, so that the compiler needs a single spare register for all the sums.
    Words count;
    asm("eor %1.16b, %2.16b, %3.16b\n\tcnt %1.16b, %1.16b\n\tadd %0.16b, %0.16b, %1.16b"
        : "+w"(sum), "=&w"(count)
        : "w"(a), "w"(b));
    return sum;
#else
    Words count = a ^ b;
    count -= count >> 1 & 0x55555555;
    count = (count & 0x33333333) + (count >> 2 & 0x33333333);
    return sum + ((count + (count >> 4)) & 0x0f0f0f0f);
#endif
  }
};

#endif
#endif

}  // namespace

void bit_product(const Product& product, const BitEpilogue& epilogue, const Queue& /*queue*/) {
  std::visit([&](const auto& chosen) { CpuProduct<BitKernel>(product).run(AllTiles{}, chosen); },
             epilogue);
}

}  // namespace rabbet::detail::RABBET_TARGET
