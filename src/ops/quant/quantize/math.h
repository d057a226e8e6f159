// The per-element arithmetic of the quantisers. Every back end runs these very lines, which is what
// makes their bits equal.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/dtypes.h"

namespace rabbet::detail {

/// The largest magnitudes on either side of zero, as float bits. Those order like the floats, and
/// put NaN above infinity, so an integer maximum also notices both.
struct RowExtent {
  int32_t positive = 0;
  uint32_t negative = 0;  ///< With its sign bit; without one there was no negative value.

  RABBET_HOST_DEVICE void include(float x) {
    positive = larger(positive, bit_cast<int32_t>(x));
    negative = larger(negative, bit_cast<uint32_t>(x));
  }
};

/// Adding this rounds to even and leaves the integer in the low bits, at the speed of an addition;
/// on a GPU a conversion runs at an eighth of that.
inline constexpr float kRounder = 0x1.8p23F;

/// rint(value) within [low, high], and 0 for NaN.
RABBET_HOST_DEVICE int32_t round_within(float value, float low, float high) {
  const float clamped = value == value ? smaller(larger(value, low), high) : 0;
  return bit_cast<int32_t>(clamped + kRounder) - bit_cast<int32_t>(+kRounder);
}

struct RowQuantizer {
  float scale;
  int32_t zero_point;

  RABBET_HOST_DEVICE static RowQuantizer fit(RowExtent extent, bool symmetric, float largest) {
    const auto hi = bit_cast<float>(extent.positive);
    const float lo = extent.negative >> 31 != 0 ? bit_cast<float>(extent.negative) : 0;
    if (!(hi <= FLT_MAX && lo >= -FLT_MAX)) return {__builtin_nanf(""), 0};
    if (symmetric) return {larger(larger(hi, -lo) / largest, FLT_MIN), 0};
    const float scale = larger((hi - lo) / 255, FLT_MIN);
    return {scale, round_within(-128 - lo / scale, -128, 127)};
  }

  [[nodiscard]] RABBET_HOST_DEVICE int8_t to_float8(float x) const {
    return static_cast<int8_t>(Float8E4M3FN(x / scale).bits);
  }

  [[nodiscard]] RABBET_HOST_DEVICE int8_t to_int8(float x) const { return int8_of(x / scale); }

  [[nodiscard]] RABBET_HOST_DEVICE int8_t int8_of(float quotient) const {
    const auto offset = static_cast<float>(zero_point);
    const int32_t steps = round_within(quotient, -128 - offset, 127 - offset);
    return static_cast<int8_t>(static_cast<uint32_t>(steps) + static_cast<uint32_t>(zero_point));
  }
};

}  // namespace rabbet::detail
