// The int8 micro-kernels. All are exact: vpmaddubsw would double AVX2's rate, but it saturates.
#include "ops/quant/product/kernels.h"
#include "product/cpu.h"

#ifdef __AMX_INT8__
#include "ops/quant/product/int8_amx.h"
#endif

namespace rabbet::detail::RABBET_TARGET {
namespace {

#if defined(__AMX_INT8__)

// Its kernel stands in int8_amx.h.

#elif defined(__AVX512VNNI__) || defined(__AVXVNNI__)

/// vpdpbusd multiplies unsigned bytes by signed ones, so b is raised by 128.
struct Int8Kernel {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 4;
  static constexpr int kRows = kVectorRegisters == 32 ? 8 : 6;
  static constexpr int kVectors = 2;
  static constexpr int kMaxSteps = 1 << 20;
  static constexpr bool kBiased = true;

  static Words widen_a(const char* bytes) { return load<Words>(bytes); }
  static Words widen_b(const char* bytes) { return load<Words>(bytes) ^ 0x80808080; }
  static Words step(Words sum, Words a, Words b) {
    // With the intrinsic, GCC 12 copies every sum to another register and back at each step.
#ifdef __AVX512VNNI__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#else
    // Without the prefix, the assembler would choose AVX-512's encoding of the same instruction.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "x"(a));
#endif
    return sum;
  }
  static Words finish(Words sum) { return sum; }
};

#elif defined(__ARM_FEATURE_DOTPROD)

struct Int8Kernel {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 4;
  static constexpr int kRows = 4;
  static constexpr int kVectors = 4;
  static constexpr int kMaxSteps = 1 << 20;
  static constexpr bool kBiased = false;

  static Words widen_a(const char* bytes) { return load<Words>(bytes); }
  static Words widen_b(const char* bytes) { return widen_a(bytes); }
  static Words step(Words sum, Words a, Words b) {
    return bit_cast<Words>(
        vdotq_s32(bit_cast<int32x4_t>(sum), bit_cast<int8x16_t>(b), bit_cast<int8x16_t>(a)));
  }
  static Words finish(Words sum) { return sum; }
};

#else

/// A word is two int16.
struct Int8Kernel {
  using Sum = uint32_t;
  static constexpr int kBytesPerWord = 2;
  static constexpr int kRows = kVectorBytes == 32 ? 6 : 4;
  static constexpr int kVectors = kVectorRegisters == 32 ? 4 : 2;
  static constexpr int kMaxSteps = 1 << 20;
  static constexpr bool kBiased = false;

  static Words widen_a(const char* bytes) {
#ifdef __AVX2__
    return bit_cast<Words>(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#elif defined(__aarch64__)
    return bit_cast<Words>(vmovl_s8(load<int8x8_t>(bytes)));
#else
    return bit_cast<Words>(
        __builtin_convertvector(load<Vec<int8_t, kLanes<int16_t> > >(bytes), Vec<int16_t>));
#endif
  }
  static Words widen_b(const char* bytes) { return widen_a(bytes); }
  static Words step(Words sum, Words a, Words b) {
    // As one statement, so that the compiler needs a single spare register for all the sums.
    [[maybe_unused]] Words products;
#ifdef __AVX2__
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
#elif defined(__aarch64__)
    asm("mul %1.8h, %2.8h, %3.8h\n\tsadalp %0.4s, %1.8h"
        : "+w"(sum), "=&w"(products)
        : "w"(a), "w"(b));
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

}  // namespace

void int8_product(const Product& product, const AnyScheduler& scheduler,
                  const Int8Epilogue& epilogue, [[maybe_unused]] const Queue& queue) {
#ifdef __AMX_INT8__
  const auto* grouped = std::get_if<GroupTiles>(&scheduler);
  const int64_t groups = grouped != nullptr ? grouped->groups : 1;
  // AMX multiplies 32 rows even when there are fewer, and then VNNI is the faster.
  constexpr int64_t kMostVnniRows = 8;
  if (product.a.count <= kMostVnniRows * groups) {
    return avx512vnni::int8_product(product, scheduler, epilogue, queue);
  }
  CpuProduct<Int8Kernel, NoHook, MatrixTile>(product).run(scheduler, epilogue);
#else
  // AVX-512 reads the panels so fast that it gains when they are short enough to stay in L1.
  using Tile = RegisterTile<Int8Kernel, kVectorBytes == 64 ? 128 : 256>;
  CpuProduct<Int8Kernel, NoHook, Tile>(product).run(scheduler, epilogue);
#endif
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
