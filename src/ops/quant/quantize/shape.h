// The shape of a quantiser's scales, for the operators that check it and the binding that makes it.
#pragma once

#include "core/check.h"
#include "ops/quant/quantize/kernels.h"

namespace rabbet::detail {

inline Dims scales_shape(const Dims& shape, quant::Block block) {
  if (block == quant::Block::kRow) return with_last(shape, 1);
  Dims scales = with_last(shape, ceil_div(last_size(shape), kBlockSide));
  if (block == quant::Block::k128x128 && shape.size() > 1) {
    scales[shape.size() - 2] = ceil_div(last_size(shape, 1), kBlockSide);
  }
  return scales;
}

}  // namespace rabbet::detail
