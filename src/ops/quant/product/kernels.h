#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/quant/product/math.h"
#include "product/product.h"

namespace rabbet::detail {

inline constexpr TileWidths kByteWidths = {16, 32, 48, 64, 96, 128, 192, 256};
inline constexpr TileWidths kGroupWidths = {64, 128, 256};

inline constexpr KernelTraits kInt8Traits{
    .widths = kByteWidths, .group_widths = kGroupWidths, .least_bytes_per_word = 2};
inline constexpr KernelTraits kFloat8Traits{.widths = kByteWidths,
                                            .group_widths = kGroupWidths,
                                            .least_bytes_per_word = 1,
                                            .hook_cycles = 20,
                                            .sums_floats = true};
inline constexpr KernelTraits kBlockFloat8Traits{.widths = kByteWidths,
                                                 .group_widths = kGroupWidths,
                                                 .least_bytes_per_word = 1,
                                                 .hook_cycles = 70,
                                                 .has_block_terms = true,
                                                 .sums_floats = true};

/// sums[n] = the sum of row n of b. `constant` is set to `value` by the same launch.
struct RowSumsProblem {
  Rows b;
  int32_t* sums;
  int32_t* constant;
  int32_t value;
};

// clang-format off
#define RABBET_BYTE_PRODUCTS                                                                  \
  void int8_product(const Product& product, const AnyScheduler& scheduler,                    \
                    const Int8Epilogue& epilogue, const Queue& queue);                        \
  void float8_product(const Product& product, const AnyScheduler& scheduler,                  \
                      const Float8Epilogue& epilogue, const Queue& queue);                    \
  void block_float8_product(const Product& product, const AnyScheduler& scheduler,            \
                            const BlockScales& scales, const Float8Epilogue& epilogue,        \
                            const Queue& queue);
// clang-format on

RABBET_DECLARE_KERNELS(RABBET_BYTE_PRODUCTS)
RABBET_DECLARE_KERNELS(void int8_row_sums(const RowSumsProblem& problem, const Queue& queue);)

namespace sm90 {
RABBET_BYTE_PRODUCTS
}

}  // namespace rabbet::detail
