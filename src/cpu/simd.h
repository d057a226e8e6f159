// Vectors as wide as the instruction set that this file is being compiled for.
//
// The build compiles each CPU kernel file for several instruction sets, with RABBET_TARGET as the
// namespace. Whatever such a file defines or instantiates must be in that namespace or be inlined:
// the linker keeps one copy of an inline function, and might keep the AVX-512 one.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cstdint>
#include <cstring>
#include <utility>

#include "rabbet/detail/arithmetic.h"
#include "rabbet/dtype.h"

namespace rabbet::detail::RABBET_TARGET {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * kCount)]] = T;
};

template <class T, int kCount = kLanes<T>>
using Vec = typename VectorOf<T, kCount>::Type;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(LaneOf<V>);

template <class V>
RABBET_HOST_DEVICE V splat(LaneOf<V> value) {
  return value - V{};  // Unlike adding zero, this keeps the sign of -0.0.
}

template <class V>
RABBET_HOST_DEVICE V load(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof(V));
  return vector;
}

template <class V>
RABBET_HOST_DEVICE void store(void* to, V vector) {
  std::memcpy(to, &vector, sizeof(V));
}

template <class V>
RABBET_HOST_DEVICE LaneOf<V> sum_lanes(V vector) {
  if constexpr (kLanesOf<V> == 2) {
    return vector[0] + vector[1];
  } else {
    using Half = Vec<LaneOf<V>, kLanesOf<V> / 2>;
    const char* bytes = reinterpret_cast<const char*>(&vector);
    return sum_lanes(load<Half>(bytes) + load<Half>(bytes + sizeof(Half)));
  }
}

/// One step of transpose(), on two rows that lie kSide apart. In each group of 2 * kSide lanes, the
/// second half of the upper row trades places with the first half of the lower row.
template <int kSide, class V, int... kLane>
RABBET_HOST_DEVICE void swap_squares(V& upper, V& lower, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = sizeof...(kLane);
  const V a = upper;
  const V b = lower;
  upper = __builtin_shufflevector(a, b, (kLane & kSide ? kLane - kSide + kCount : kLane)...);
  lower = __builtin_shufflevector(a, b, (kLane & kSide ? kLane + kCount : kLane + kSide)...);
}

/// Transposes a square matrix whose rows are vectors.
template <class V, int kSide = kLanesOf<V> / 2>
RABBET_HOST_DEVICE void transpose(V* rows) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanesOf<V>; ++i) {
    if ((i & kSide) != 0) continue;
    swap_squares<kSide>(rows[i], rows[i + kSide], std::make_integer_sequence<int, kLanesOf<V>>());
  }
  if constexpr (kSide > 1) transpose<V, kSide / 2>(rows);
}

/// a * b + c, in one instruction where the processor has one. The build never contracts by itself.
template <class V>
RABBET_HOST_DEVICE V multiply_add(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec<float>>) return vfmaq_f32(c, a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return vfmaq_f64(c, a, b);
#endif
  return a * b + c;
}

template <class V>
RABBET_HOST_DEVICE V reciprocal(V value) {
  return 1 / value;
}

/// e^x for x <= 0, within 3 ulp; 0 where the result would be subnormal. NaN stays NaN.
template <class V>
RABBET_HOST_DEVICE V exp_nonpositive(V x) {
  using T = LaneOf<V>;
  constexpr bool kSingle = sizeof(T) == 4;
  using Bits = Vec<std::conditional_t<kSingle, uint32_t, uint64_t>>;
  constexpr int kSignificandBits = kSingle ? 23 : 52;
  constexpr int kDegree = kSingle ? 7 : 13;
  constexpr T kLowest = kSingle ? -87.3 : -708.3;
  // Adding this rounds to an integer and leaves it, plus the exponent's bias, in the low bits.
  constexpr T kRounder = kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  // ln 2 in two parts; the first is short enough for its product with the exponent to be exact.
  constexpr T kLn2High = kSingle ? 0.693359375 : 6.93147180369123816490e-1;
  constexpr T kLn2Low = kSingle ? -2.1219444005469058e-4 : 1.90821492927058770002e-10;

  const V shifted = x * static_cast<T>(1.44269504088896340736) + kRounder;
  const V exponent = shifted - kRounder;
  const V rest = x - exponent * kLn2High - exponent * kLn2Low;
  T coefficient = 1;
#pragma GCC unroll 16
  for (int i = 2; i <= kDegree; ++i) coefficient /= static_cast<T>(i);
  V series = splat<V>(coefficient);
#pragma GCC unroll 16
  for (int i = kDegree; i > 0; --i) {
    coefficient = i <= 2 ? 1 : coefficient * static_cast<T>(i);
    series = multiply_add(series, rest, splat<V>(coefficient));
  }
  return x < kLowest ? V{} : series * bit_cast<V>(bit_cast<Bits>(shifted) << kSignificandBits);
}

}  // namespace rabbet::detail::RABBET_TARGET
