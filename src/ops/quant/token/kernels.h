#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/quant/token/token.h"

namespace rabbet::detail {

/// The 16-bit arrays are dense and of `dtype`; those that are absent are null. The token, the gain
/// and the weights' rows start at multiples of 16 bytes. It is kept small, since a launch waits for
/// each 64 bytes of its arguments when it first reads them.
struct TokenProblem {
  struct Layer {
    const char* weight;
    const float* scale;  ///< Dense.
    const uint16_t* bias;
    int rows;
    int pitch_bytes;  ///< Of the weight.
  };

  DType dtype;
  bool is_float8 = false;
  bool has_block_scales = false;
  bool is_gated = false;
  quant::Activation activation = {};
  int length = 0;
  int outputs = 0;
  float eps = 0;
  Layer layers[kMostTokenLayers] = {};
  const char* x = nullptr;
  const char* gain = nullptr;
  const uint16_t* residual = nullptr;
  uint16_t* out = nullptr;
};

namespace gpu {
void project_token(const TokenProblem& problem, const Queue& queue);
}

}  // namespace rabbet::detail
