// The activations of gated_quantize, for a GPU thread's scalars and for SIMD vectors. Each is x
// times a distribution function, and keeps its relative accuracy where that function is tiny.
#pragma once

#include "rabbet/quant.h"

#ifdef __CUDACC__
#include "cuda/scalar.cuh"
#define RABBET_ACTIVATION __device__ __forceinline__
#else
#include "cpu/simd.h"
#define RABBET_ACTIVATION RABBET_HOST_DEVICE
#endif

namespace rabbet::detail::RABBET_TARGET {

template <class V>
RABBET_ACTIVATION V magnitude(V x) {
#ifdef __CUDACC__
  return fabsf(x);
#else
  return x < 0 ? -x : x;
#endif
}

template <class V>
RABBET_ACTIVATION V logistic(V x) {
  const V decay = exp_nonpositive(-magnitude(x));
  const V upper = reciprocal(1 + decay);
  return x < 0 ? decay * upper : upper;
}

/// The standard normal distribution function. Its tail beyond a is exp(-a^2 / 2) times a smooth
/// function of t = 1 / (1 + 0.3 a), to which this polynomial is fitted within 1.5e-7 (relative).
template <class V>
RABBET_ACTIVATION V normal_distribution(V x) {
  constexpr float kFit[] = {0.0356771983F, -0.157213584F, 0.206372216F, -0.0537013933F,
                            0.128571272F,  0.0999104977F, 0.120754443F, 0.119629264F};
  const V t = reciprocal(multiply_add(magnitude(x), splat<V>(0.3F), splat<V>(1)));
  V series = splat<V>(kFit[0]);
  RABBET_UNROLL
  for (int i = 1; i < 8; ++i) series = multiply_add(series, t, splat<V>(kFit[i]));
  const V tail = exp_nonpositive(-0.5F * x * x) * (t * series);
  return x < 0 ? tail : 1 - tail;
}

/// Calls `function` with the activation as a function of V.
template <class V, class Function>
RABBET_ACTIVATION void visit_activation(quant::Activation activation, const Function& function) {
  if (activation == quant::Activation::kSilu) {
    function([](V x) { return x * logistic(x); });
  } else if (activation == quant::Activation::kGelu) {
    function([](V x) { return x * normal_distribution(x); });
  } else {
    // (1 + tanh(z)) / 2 is logistic(2 z), here with z = sqrt(2 / pi) * (x + 0.044715 x^3).
    function([](V x) {
      return x * logistic(x * multiply_add(x * x, splat<V>(0.0713548163F), splat<V>(1.59576912F)));
    });
  }
}

}  // namespace rabbet::detail::RABBET_TARGET
