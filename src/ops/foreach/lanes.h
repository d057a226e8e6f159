// What the elementary functions are built from. V is a vector of floats or doubles on the CPU, and
// a single one on the GPU.
#pragma once

#include <cmath>
#include <limits>

#include "rabbet/dtype.h"
#ifndef __CUDACC__
#include "core/math.h"
#include "cpu/simd.h"
#endif

namespace rabbet::detail::RABBET_TARGET::elementary {

#ifdef __CUDACC__
template <class V>
using LaneOf = V;

template <class V>
using BitsOf = std::conditional_t<sizeof(V) == 4, uint32_t, uint64_t>;

template <class V>
RABBET_HOST_DEVICE V multiply_add(V a, V b, V c) {
  return fma(a, b, c);
}

/// CUDA's is not exact for every power of two, and callers may round the result down.
template <class V>
RABBET_HOST_DEVICE V log2(V x) {
  const V logarithm = ::log2(x);
  const bool is_power = bit_cast<BitsOf<V>>(x) << (sizeof(V) == 4 ? 9 : 12) == 0;
  return is_power ? rint(logarithm) : logarithm;
}
#else
template <class V>
using BitsOf = Vec<std::conditional_t<sizeof(LaneOf<V>) == 4, uint32_t, uint64_t>>;
#endif

template <class V>
inline constexpr bool kIsSingle = sizeof(LaneOf<V>) == 4;

template <class V>
inline constexpr int kFractionBits = kIsSingle<V> ? 23 : 52;

inline constexpr double kInfinite = std::numeric_limits<double>::infinity();
inline constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kPi = 3.14159265358979323846;

/// A constant in every lane.
template <class V>
RABBET_HOST_DEVICE V all(double value) {
  return static_cast<LaneOf<V>>(value) - V{};
}

/// The same for a constant that depends on the precision.
template <class V>
RABBET_HOST_DEVICE V all(double if_single, double if_double) {
  return all<V>(kIsSingle<V> ? if_single : if_double);
}

/// Adding this to a small number rounds it to an integer, which the sum has in its lowest bits.
template <class V>
RABBET_HOST_DEVICE V rounder() {
  return all<V>(0x1.8p23, 0x1.8p52);
}

template <class V>
RABBET_HOST_DEVICE BitsOf<V> bits_of(V x) {
  return bit_cast<BitsOf<V>>(x);
}

template <class V>
RABBET_HOST_DEVICE BitsOf<V> sign_bit_of(V x) {
  return bits_of(x) & bits_of(all<V>(-0.0));
}

/// x, negated where `other` has its sign bit set.
template <class V>
RABBET_HOST_DEVICE V times_sign_of(V x, V other) {
  return bit_cast<V>(bits_of(x) ^ sign_bit_of(other));
}

/// The coefficients go from the constant to the highest power.
template <class V, class... Higher>
RABBET_HOST_DEVICE V polynomial(V t, double constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return all<V>(constant);
  } else {
    return multiply_add(polynomial(t, higher...), t, all<V>(constant));
  }
}

// CUDA has functions of the names below. The CPU gets them for vectors here.
#ifndef __CUDACC__
template <class V>
RABBET_HOST_DEVICE V fabs(V x) {
  return times_sign_of(x, x);
}

template <class V>
RABBET_HOST_DEVICE V sqrt(V x) {
  V root = {};
  for (int lane = 0; lane < kLanesOf<V>; ++lane) root[lane] = square_root(x[lane]);
  return root;
}

template <class V>
RABBET_HOST_DEVICE V rsqrt(V x) {
  return 1 / sqrt(x);
}

/// The nearest integer, and the even one at a tie.
template <class V>
RABBET_HOST_DEVICE V rint(V x) {
  const V all_whole = all<V>(0x1p23, 0x1p52);
  const V size = fabs(x);
  return times_sign_of(size < all_whole ? size + all_whole - all_whole : size, x);
}

template <class V>
RABBET_HOST_DEVICE V floor(V x) {
  const V nearest = rint(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V>
RABBET_HOST_DEVICE V ceil(V x) {
  return -floor(-x);
}

template <class V>
RABBET_HOST_DEVICE V trunc(V x) {
  return times_sign_of(floor(fabs(x)), x);
}

/// Whether a comparison holds in any lane.
template <class Mask>
RABBET_HOST_DEVICE bool any_lane(Mask mask) {
  return sum_lanes(mask) != 0;
}
#endif

}  // namespace rabbet::detail::RABBET_TARGET::elementary
