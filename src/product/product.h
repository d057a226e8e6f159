// The matrix product that the int8 and 1-bit families share: out[m, n] is an epilogue of the sum
// over the bytes of row m of a and row n of b.
//
// A family supplies the instruction that forms the sum on each back end, and an epilogue:
//
//   struct Epilogue {
//     using Outputs = TypeList<...>;                    // the element types of out
//     RowTerm row(int64_t m) const;                     // at most 4 bytes, read once a tile
//     ColumnTerm column(int64_t n) const;
//     template <class Out> Out apply(int32_t sum, RowTerm, ColumnTerm) const;
//   };
//
// For 16-bit floats, apply<Out> is apply<float>, rounded. An epilogue whose Outputs are
// TypeList<bool> has `int32_t margin(sum, RowTerm, ColumnTerm)` instead: out is then bits, most
// significant first, set where that is negative. Its terms are 32-bit integers, which count only
// through their sum.
#pragma once

#include <cstdint>

#include "core/dtypes.h"
#include "core/frame.h"
#include "product/plan.h"

namespace rabbet::detail {

template <class Epilogue>
inline constexpr bool kPacksBits = std::is_same_v<typename Epilogue::Outputs, TypeList<bool>>;

struct Product {
  Rows a;
  Rows b;  ///< As long as the rows of a, in 1-byte elements.
  Rows out;
  ProductPlan plan;
  /// Scratch: on the CPU the widened rows of a, and on Hopper its shifted copies, if any.
  Rows prepared_a;

  /// When present, sum[m, n] is first lowered by row_factors[m] * column_factors[n], both int32.
  Strided row_factors = {};
  Strided column_factors = {};

  [[nodiscard]] RABBET_HOST_DEVICE bool has_factors() const { return row_factors.data != nullptr; }
};

RABBET_HOST_DEVICE uint32_t factor_at(const Strided& factors, int64_t index) {
  return static_cast<const uint32_t*>(factors.data)[index * factors.stride];
}

/// Rows of an operand start at a multiple of this; TMA and cp.async both ask for 16.
inline int64_t operand_alignment(const Frame& frame) { return frame.caps().cuda ? 16 : 1; }

/// Plans the product of operands that `frame` has staged, and takes its scratch.
template <class Epilogue>
Product make_product(Frame& frame, ProductKind kind, const Rows& a, const Rows& b, const Rows& out,
                     bool has_factors = false, int classes = 1) {
  ProductShape shape{a.count,     b.count, a.length, kPacksBits<Epilogue> ? 0 : size_of(out.dtype),
                     has_factors, kind,    classes,  sizeof(typename Epilogue::ColumnTerm)};
  Rows prepared{};
  if (!frame.caps().cuda) {
    const int64_t most_words = kind == ProductKind::kFloat8 ? a.length : ceil_div(a.length, 2);
    prepared = frame.take_rows(DType::kUInt32, packed_rows(a.count), packed_pitch(most_words), 1);
  } else if (classes > 1) {
    shape.k_bytes = round_up(a.length + 15, 16);
    prepared = frame.take_rows(a.dtype, classes * a.count, shape.k_bytes, 16);
  }
  return {a, b, out, plan_product(shape, frame.caps()), prepared};
}

}  // namespace rabbet::detail
