#pragma once

#include <cstdint>
#include <variant>

#include "core/backend.h"
#include "ops/bits/product/math.h"
#include "product/product.h"

namespace rabbet::detail {

struct PackProblem {
  /// The rows to pack or, when `transposed`, a matrix whose columns are to be packed.
  Rows x;
  bool transposed;
  Rows out;
  SignRule rule;
  bool big_endian;
};

struct UnpackProblem {
  Rows packed;
  Rows out;
  uint64_t plus_one;  ///< The bits of each value in out's dtype.
  uint64_t minus_one;
  bool big_endian;
};

/// The Hopper kernel stores bits in whole words, and each width is compiled for three epilogues.
inline constexpr KernelTraits kBitTraits{.widths = {32, 64, 128, 256}, .least_bytes_per_word = 2};

/// With no more rows than this in one operand, counting bits one word at a time keeps up with
/// memory.
inline constexpr int kMostThinRows = 4;

using BitEpilogue = std::variant<DistanceEpilogue, ScaledDotEpilogue, ThresholdEpilogue>;

RABBET_DECLARE_KERNELS(void pack(const PackProblem& problem, const Queue& queue);
                       void unpack(const UnpackProblem& problem, const Queue& queue);
                       void bit_product(const Product& product, const BitEpilogue& epilogue,
                                        const Queue& queue);)

namespace gpu {
/// Fills the epilogue's popcounts.
void count_bits(const Product& product, const DistanceEpilogue& distance, const Queue& queue);

/// For an operand of up to kMostThinRows, and numbers out. It takes rows with any alignment, and
/// needs no plan and no popcounts.
void thin_bit_product(const Product& product, const BitEpilogue& epilogue, const Queue& queue);
}  // namespace gpu

namespace sm90 {
void bit_product(const Product& product, const BitEpilogue& epilogue, const Queue& queue);
}

}  // namespace rabbet::detail
