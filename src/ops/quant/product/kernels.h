#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/quant/product/math.h"
#include "product/product.h"

namespace rabbet::detail {

inline constexpr KernelTraits kInt8Traits{.widths = {16, 32, 48, 64, 96, 128, 192, 256},
                                          .least_bytes_per_word = 2};
/// Promotion takes twice the registers for sums, which leaves none for the widest tile.
inline constexpr KernelTraits kFloat8Traits{
    .widths = {16, 32, 48, 64, 96, 128, 192}, .least_bytes_per_word = 1, .hook_cycles = 400};

/// sums[n] = the sum of row n of b. `constant` is set to `value` by the same launch.
struct RowSumsProblem {
  Rows b;
  int32_t* sums;
  int32_t* constant;
  int32_t value;
};

RABBET_DECLARE_KERNELS(void int8_product(const Product& product, const Int8Epilogue& epilogue,
                                         const Queue& queue);
                       void float8_product(const Product& product, const Float8Epilogue& epilogue,
                                           const Queue& queue);
                       void int8_row_sums(const RowSumsProblem& problem, const Queue& queue);)

namespace amx {
void int8_product(const Product& product, const Int8Epilogue& epilogue);
}

namespace sm90 {
void int8_product(const Product& product, const Int8Epilogue& epilogue, const Queue& queue);
void float8_product(const Product& product, const Float8Epilogue& epilogue, const Queue& queue);
}  // namespace sm90

}  // namespace rabbet::detail
