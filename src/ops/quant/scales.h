// Checking and staging the scales and zero points that both the products and the quantisers take.
#pragma once

#include <variant>

#include "core/check.h"
#include "core/frame.h"
#include "product/per_index.h"

namespace rabbet::detail {

/// Checks a Scale or ZeroPoint for the rows of `matrix`. With batch axes, the values may also lie
/// in one flat column, as vLLM keeps them.
template <class T>
void check_per_row(const char* op, const Checker& check, const char* name,
                   const std::variant<T, TensorView>& given, const TensorView& matrix) {
  const auto* view = std::get_if<TensorView>(&given);
  if (view == nullptr) {
    if constexpr (std::is_integral_v<T>) check.range(name, std::get<T>(given), INT8_MIN, INT8_MAX);
    return;
  }
  check.input(name, *view, std::is_integral_v<T> ? DType::kInt32 : kFloats);
  const Dims rows = leading(matrix.shape);
  const Dims column = with_last(matrix.shape, 1);
  if (view->numel() == 1 || view->shape == rows || view->shape == column) return;
  const Dims flat{TensorView(nullptr, DType::kInt8, rows).numel(), 1};
  if (view->shape == flat) return;
  throw ValueError(op, name, " has shape ", view->shape, ", but the rows it belongs to have shape ",
                   rows, "; expected one element, ", rows, " or ", column,
                   rows.size() > 1 ? ", or the last with its rows flattened." : ".");
}

template <class T>
PerIndex<T> stage(Frame& frame, const std::variant<T, TensorView>& given) {
  if (const auto* view = std::get_if<TensorView>(&given)) return {frame.strided_input(*view), 0};
  return {{}, std::get<T>(given)};
}

inline void check_symmetric(const char* op, DType dtype, bool has_zero_point) {
  if (has_zero_point && dtype != DType::kInt8) {
    throw ValueError(op, dtype, " takes no zero point; expected the symmetric form, or int8.");
  }
}

}  // namespace rabbet::detail
