// Per-element arithmetic that several families use, for host and device.
#pragma once

#include "rabbet/dtype.h"

namespace rabbet::detail {

RABBET_HOST_DEVICE float square_root(float x) { return __builtin_sqrtf(x); }
RABBET_HOST_DEVICE double square_root(double x) { return __builtin_sqrt(x); }

/// The larger of two numbers, or NaN if either is NaN.
template <class T>
RABBET_HOST_DEVICE T larger_or_nan(T a, T b) {
  const T larger = a < b ? b : a;
  return b == b ? larger : b;
}

/// Interpolates from the nearer end, so that weights of 0 and 1 give exactly `from` and `to`.
template <class T>
RABBET_HOST_DEVICE T lerp(T from, T to, T weight) {
  const bool near_start = weight < T{0.5} && weight > T{-0.5};
  return (near_start ? from : to) + (near_start ? weight : weight - 1) * (to - from);
}

}  // namespace rabbet::detail
