// sin, cos and tan for both back ends. CUDA's own keep an array in local memory for huge arguments.
#pragma once

#include "ops/foreach/series.h"

namespace rabbet::detail::RABBET_TARGET::elementary {

/// An angle as quarter_turns * pi / 2 + rest, where the rest is within about pi / 4 of 0.
template <class V>
struct Angle {
  BitsOf<V> quarter_turns;  ///< Only the lowest two bits mean anything.
  V rest;
};

struct HugeAngle {
  uint32_t quarter_turns;
  double rest;
};

#ifdef __CUDACC__
#define RABBET_RARELY_CALLED static __device__ __noinline__
#else
#define RABBET_RARELY_CALLED [[gnu::noinline]] inline
#endif

/// Reduces a finite angle of at least 1, by Payne and Hanek's method: the significand is multiplied
/// by just those bits of 2 / pi that give neither whole turns nor terms too small to matter.
RABBET_RARELY_CALLED HugeAngle reduce_huge_angle(double x) {
  using Long = unsigned __int128;
  // The first word is the 64 bits before the binary point.
  static constexpr uint64_t kTwoOverPi[] = {
      0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,
      0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
      0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,
      0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
      0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
  constexpr uint64_t kQuarterPi = 0xc90fdaa22168c235;  // In units of 2^-64.
  constexpr uint64_t kLeadingOne = uint64_t{1} << 52;

  const auto bits = bit_cast<uint64_t>(x);
  const uint64_t significand = bits % kLeadingOne + kLeadingOne;
  const int exponent = static_cast<int>(bits >> 52) - 1075;  // That of the significand's last bit.
  const unsigned first_bit = exponent + 62;
  // This becomes the angle in units of 2^-128 turns, so whole turns overflow and vanish. Unrolled,
  // the loop would decide how many registers the GPU's kernels need.
  Long angle = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int word = 0; word < 3; ++word) {
    const uint64_t* at = kTwoOverPi + first_bit / 64 + word;
    const uint64_t digits = at[0] << first_bit % 64 | at[1] >> 1 >> (63 - first_bit % 64);
    const Long product = Long{significand} * digits;
    angle = word < 2 ? (angle << 64) + product : angle + (product >> 64);
  }
  const bool rounds_up = (angle >> 125 & 1) != 0;
  const Long from_nearest = rounds_up ? -(angle << 2) : angle << 2;
  const Long radians = (from_nearest >> 64) * kQuarterPi +
                       (Long{static_cast<uint64_t>(from_nearest)} * kQuarterPi >> 64);
  // The first term is exact, so the sum is rounded about once.
  const double rest = static_cast<double>(static_cast<uint64_t>(radians >> 75)) * 0x1p-52 +
                      static_cast<double>(static_cast<uint64_t>(radians >> 11)) * 0x1p-116;
  return {static_cast<uint32_t>(angle >> 126) + rounds_up, rounds_up ? -rest : rest};
}

#undef RABBET_RARELY_CALLED

/// For x >= 0. Infinity and NaN leave a rest of NaN.
template <class V>
RABBET_HOST_DEVICE Angle<V> reduce_angle(V x) {
  // pi / 2 is subtracted in parts. All but the last are short enough for their products with the
  // count to be exact, unless x is huge, and what each subtraction loses to rounding is kept.
  const V shifted = multiply_add(x, all<V>(2 / kPi), rounder<V>());
  const V minus_count = rounder<V>() - shifted;
  V rest = multiply_add(minus_count, all<V>(0x1.92p0, 0x1.921fb548p0), x);
  V lost = minus_count * all<V>(0x1.1a6264p-54, -0x1.dadfb63eeeb3p-124);
  const auto subtract = [&](V part) {
    const V before = rest;
    rest = multiply_add(minus_count, part, before);
    lost += multiply_add(minus_count, part, before - rest);
  };
  subtract(all<V>(0x1.fb4p-12, -0x1.de973dc8p-31));
  subtract(all<V>(0x1.444p-24, -0x1.9d9cceb8p-62));
  subtract(all<V>(0x1.68cp-39, -0x1.1fc8f8c8p-93));
  Angle<V> angle{bits_of(shifted), rest + lost};

  const auto is_huge = (x > all<V>(0x1p12, 0x1p22)) & (x < all<V>(kInfinite));
#if defined(__CUDA_ARCH__)
  if (is_huge) {
    const HugeAngle huge = reduce_huge_angle(x);
    angle = {huge.quarter_turns, static_cast<V>(huge.rest)};
  }
#elif defined(__CUDACC__)
  (void)is_huge;
#else
  if (any_lane(is_huge)) [[unlikely]] {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanesOf<V>; ++lane) {
      if (is_huge[lane] == 0) continue;
      const HugeAngle huge = reduce_huge_angle(x[lane]);
      angle.quarter_turns[lane] = huge.quarter_turns;
      angle.rest[lane] = static_cast<LaneOf<V> >(huge.rest);
    }
  }
#endif
  return angle;
}

/// These two are for x within pi / 4 of 0.
template <class V>
RABBET_HOST_DEVICE V sin_near_zero(V x) {
  return multiply_add(x * (x * x), sin_series(x * x), x);
}

template <class V>
RABBET_HOST_DEVICE V cos_near_zero(V x) {
  return multiply_add(x * x, cos_series(x * x), all<V>(1));
}

/// A number whose sign bit is the bit kBit of the quarter turns.
template <int kBit, class V>
RABBET_HOST_DEVICE V bit_as_sign(const Angle<V>& angle) {
  return bit_cast<V>(angle.quarter_turns << (8 * sizeof(LaneOf<V>) - 1 - kBit));
}

template <class V>
RABBET_HOST_DEVICE V sin_of(const Angle<V>& angle) {
  const V sine = sin_near_zero(angle.rest);
  const V cosine = cos_near_zero(angle.rest);
  return times_sign_of((angle.quarter_turns & 1) != 0 ? cosine : sine, bit_as_sign<1>(angle));
}

template <class V>
RABBET_HOST_DEVICE V sin(V x) {
  return times_sign_of(sin_of(reduce_angle(fabs(x))), x);
}

template <class V>
RABBET_HOST_DEVICE V cos(V x) {
  Angle<V> angle = reduce_angle(fabs(x));
  angle.quarter_turns += 1;
  return sin_of(angle);
}

template <class V>
RABBET_HOST_DEVICE V tan(V x) {
  const Angle<V> angle = reduce_angle(fabs(x));
  const V sine = sin_near_zero(angle.rest);
  const V cosine = cos_near_zero(angle.rest);
  const auto is_odd = (angle.quarter_turns & 1) != 0;
  return times_sign_of((is_odd ? -cosine : sine) / (is_odd ? sine : cosine), x);
}

}  // namespace rabbet::detail::RABBET_TARGET::elementary
