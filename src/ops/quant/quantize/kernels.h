#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/layout.h"
#include "ops/quant/quantize/math.h"
#include "product/per_index.h"

namespace rabbet::detail {

struct QuantizeProblem {
  Rows x;
  Rows q;
  // Computed when `scales` is there, with zero points when those are too. Otherwise given.
  float* scales = nullptr;
  int32_t* zero_points = nullptr;
  PerIndex<float> given_scale = {};
  PerIndex<int32_t> given_zero_point = {};

  /// The quantiser of one row, which `records` writes out.
  [[nodiscard]] RABBET_HOST_DEVICE RowQuantizer quantizer(int64_t row, RowExtent extent,
                                                          bool records) const {
    if (scales == nullptr) return {given_scale[row], given_zero_point[row]};
    const RowQuantizer fitted =
        RowQuantizer::fit(extent, zero_points == nullptr, q.dtype == DType::kInt8 ? 127 : 448);
    if (records) scales[row] = fitted.scale;
    if (records && zero_points != nullptr) zero_points[row] = fitted.zero_point;
    return fitted;
  }
};

RABBET_DECLARE_KERNELS(void quantize(const QuantizeProblem& problem, const Queue& queue);)

}  // namespace rabbet::detail
