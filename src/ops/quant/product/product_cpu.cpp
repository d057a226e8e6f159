// The int8 and float8 micro-kernels. The int8 ones are exact: vpmaddubsw would double AVX2's rate,
// but it saturates.
#include "ops/quant/product/kernels.h"
#include "product/cpu.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

#ifdef __AVX512VNNI__

/// vpdpbusd multiplies unsigned bytes by signed ones, so b is raised by 128.
struct Int8Kernel {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 4;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
  static constexpr int kMaxSteps = 1 << 20;
  static constexpr bool kBiased = true;

  static Words widen_a(const char* bytes) { return load<Words>(bytes); }
  static Words widen_b(const char* bytes) { return load<Words>(bytes) ^ 0x80808080; }
  static Words step(Words sum, Words a, Words b) {
    // With the intrinsic, GCC 12 copies every sum to another register and back at each step.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
    return sum;
  }
  static Words finish(Words sum) { return sum; }
};

#else

/// A word is two int16.
struct Int8Kernel {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 2;
  static constexpr int kRows = kVectorBytes == 32 ? 6 : 4;
  static constexpr int kVectors = 2;
  static constexpr int kMaxSteps = 1 << 20;
  static constexpr bool kBiased = false;

  static Words widen_a(const char* bytes) {
#ifdef __AVX2__
    return bit_cast<Words>(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#else
    return bit_cast<Words>(
        __builtin_convertvector(load<Vec<int8_t, kLanes<int16_t> > >(bytes), Vec<int16_t>));
#endif
  }
  static Words widen_b(const char* bytes) { return widen_a(bytes); }
  static Words step(Words sum, Words a, Words b) {
#ifdef __AVX2__
    // As one statement, so that the compiler needs a single spare register for all twelve sums.
    Words products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
#else
    // The product of two int8 fits int16.
    const auto pairs = bit_cast<Words>(bit_cast<Vec<int16_t> >(a) * bit_cast<Vec<int16_t> >(b));
    return sum + bit_cast<Words>((bit_cast<Vec<int32_t> >(pairs << 16) >> 16) +
                                 (bit_cast<Vec<int32_t> >(pairs) >> 16));
#endif
  }
  static Words finish(Words sum) { return sum; }
};

#endif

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

void int8_product(const Product& product, const AnyScheduler& scheduler,
                  const Int8Epilogue& epilogue, [[maybe_unused]] const Queue& queue) {
#ifdef __AVX512VNNI__
  const auto* grouped = std::get_if<GroupTiles>(&scheduler);
  const int64_t groups = grouped != nullptr ? grouped->groups : 1;
  if (queue.caps.isa == Isa::amx && product.a.count > kStreamedRows * groups) {
    return amx::int8_product(product, scheduler, epilogue);
  }
#endif
  CpuProduct<Int8Kernel>(product).run(scheduler, epilogue);
}

void int8_row_sums(const RowSumsProblem& problem, const Queue& /*queue*/) {
  if (problem.constant != nullptr) *problem.constant = problem.value;
  const Rows& b = problem.b;
  parallel_for(b.count, ceil_div(1 << 17, b.length + 1), [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const int8_t* row = b.row<int8_t>(n);
      int32_t sum = 0;
      for (int64_t k = 0; k < b.length; ++k) sum += row[k];
      problem.sums[n] = sum;
    }
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
