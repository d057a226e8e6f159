#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/layout.h"
#include "ops/quant/quantize/math.h"
#include "product/per_index.h"
#include "rabbet/quant.h"

namespace rabbet::detail {

/// The columns of a block that shares a scale, and the rows of a square one.
inline constexpr int kBlockSide = 128;

/// The longest row that a GPU's block, or a CPU's thread, holds from reading it to writing it.
inline constexpr int kLongestHeldRow = 32768;

/// What is quantised.
enum class Formula : uint8_t {
  kPlain,    ///< x
  kRmsNorm,  ///< x, or x + residual, over its root mean square, times factor
  kGated,    ///< activation(x) * factor
};

struct QuantizeProblem {
  Rows x;
  Rows q = {};
  Formula formula = Formula::kPlain;
  Rows factor = {};  ///< A norm's weight is the same for every row, by a pitch of 0.
  Rows residual = {};
  Rows total = {};  ///< Has data exactly when `residual` has.
  float eps = 0;
  quant::Activation activation = {};

  quant::Block block = quant::Block::kRow;
  int64_t matrix_rows = 1;  ///< Square blocks start afresh after this many rows.
  // Computed when `scales` is there, with zero points when those are too. Otherwise given.
  float* scales = nullptr;
  int32_t* zero_points = nullptr;
  PerIndex<float> given_scale = {};
  PerIndex<int32_t> given_zero_point = {};

  // A GPU's scratch memory, with an element for each row, for rows past kLongestHeldRow.
  RowExtent* extents = nullptr;
  float* inverse_rms = nullptr;

  /// The quantiser with this index among the scales, which `records` writes out.
  [[nodiscard]] RABBET_HOST_DEVICE RowQuantizer quantizer(int64_t index, RowExtent extent,
                                                          bool records) const {
    if (scales == nullptr) return {given_scale[index], given_zero_point[index]};
    const RowQuantizer fitted =
        RowQuantizer::fit(extent, zero_points == nullptr, q.dtype == DType::kInt8 ? 127 : 448);
    if (records) scales[index] = fitted.scale;
    if (records && zero_points != nullptr) zero_points[index] = fitted.zero_point;
    return fitted;
  }

  /// A band is the rows that share a row of scales: one, or with square blocks up to 128.
  [[nodiscard]] int64_t bands() const {
    if (block != quant::Block::k128x128 || x.count == 0) return x.count;
    return x.count / matrix_rows * ceil_div(matrix_rows, kBlockSide);
  }

  struct Band {
    int64_t first;
    int64_t end;
  };

  [[nodiscard]] RABBET_HOST_DEVICE Band band(int64_t index) const {
    if (block != quant::Block::k128x128) return {index, index + 1};
    const int64_t in_matrix = ceil_div(matrix_rows, kBlockSide);
    const int64_t matrix = index / in_matrix;
    const int64_t first = matrix * matrix_rows + (index - matrix * in_matrix) * kBlockSide;
    return {first, smaller(first + kBlockSide, (matrix + 1) * matrix_rows)};
  }
};

RABBET_DECLARE_KERNELS(void quantize(const QuantizeProblem& problem, const Queue& queue);)

}  // namespace rabbet::detail
