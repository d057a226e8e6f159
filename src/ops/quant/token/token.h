// One token through 8-bit linear layers in a single launch, which is what decoding spends its time
// on. It serves rabbet.hf's fused blocks, runs on a GPU alone, and is not public.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "rabbet/quant.h"

namespace rabbet::detail {

inline constexpr const char* kProjectToken = "rabbet.quant.project_token";
inline constexpr int kMostTokenLayers = 3;
/// With a gain, half of it.
inline constexpr int kLongestToken = 32768;

struct TokenLayer {
  TensorView weight;  ///< [N, K] of int8, or of float8 in all layers.
  TensorView scale;   ///< float32 [N, 1], or [ceil(N / 128), ceil(K / 128)] with block scales.
  std::optional<TensorView> bias = {};  ///< [N]
};

/// Quantises x as `quantize` does, or with a gain as `rms_norm_quantize` does, and gives what
/// `scaled_mm` makes of that for each layer, side by side. With an activation there are two layers,
/// and the result is the activation of the first times the second. A residual is added last.
///
/// x, the gain, the biases, the residual and the result are all bfloat16 or all float16.
struct ProjectTokenArgs {
  TensorView x;  ///< [..., K] with one row. K is a multiple of 16.
  std::vector<TokenLayer> layers;
  TensorView out;
  bool has_block_scales = false;
  std::optional<TensorView> gain = {};  ///< [K]
  float eps = 0;
  std::optional<quant::Activation> activation = {};
  std::optional<TensorView> residual = {};  ///< Of the result's shape.
};

/// The length of the result's last axis.
int64_t token_outputs(const ProjectTokenArgs& args);

size_t project_token_workspace(const ProjectTokenArgs& args);
void project_token(const ProjectTokenArgs& args, const Context& ctx);

}  // namespace rabbet::detail
