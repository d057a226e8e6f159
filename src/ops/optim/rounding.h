// Stochastic rounding to 16 bits.
#pragma once

#include "core/math.h"

namespace rabbet::detail::RABBET_TARGET {

/// Random bits for the elements of one parameter at one step.
class Dice {
 public:
  Dice() = default;

  RABBET_HOST_DEVICE Dice(uint64_t seed, float step, int64_t parameter) {
    const uint64_t key = scramble(scramble(seed) ^ (uint64_t{bit_cast<uint32_t>(step)} << 32 |
                                                    static_cast<uint32_t>(parameter)));
    low_ = static_cast<uint32_t>(key);
    high_ = static_cast<uint32_t>(key >> 32);
  }

  /// Three numbers of 16 bits: one rounds the parameter, and two its moments.
  struct Roll {
    uint32_t param;
    uint32_t moments[2];
  };

  [[nodiscard]] RABBET_HOST_DEVICE Roll roll(uint32_t element) const {
    // A hash by rounds of a shift and an odd multiplier, with Murmur3's constants.
    uint32_t x = (element + low_) * 0x9e3779b1U;
    x = (x ^ x >> 16 ^ high_) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    x ^= x >> 16;
    return {x >> 16, {x & 0xffff, x * 0x9e3779b1U >> 16}};
  }

 private:
  /// One step of SplitMix64.
  RABBET_HOST_DEVICE static uint64_t scramble(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint32_t low_ = 0;
  uint32_t high_ = 0;
};

/// One of the two values of T around x, the nearer the likelier, given 16 random bits.
template <class T>
RABBET_HOST_DEVICE float round_at_random(float x, uint32_t random) {
  float rounded = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    rounded = bit_cast<float>((bit_cast<uint32_t>(x) + random) & 0xffff0000U);
  } else {
    // float16's subnormals are spaced as its lowest normal numbers are, so a small value is moved
    // up among those, rounded there, and moved back.
    constexpr float kLowestNormal = 0x1p-14F;
    const float magnitude = __builtin_fabsf(x);
    const float lift = magnitude < kLowestNormal ? kLowestNormal : 0;
    const uint32_t bits = (bit_cast<uint32_t>(magnitude + lift) + (random >> 3)) & 0xffffe000U;
    rounded = __builtin_copysignf(bit_cast<float>(bits) - lift, x);
  }
  return x == x ? rounded : x;
}

}  // namespace rabbet::detail::RABBET_TARGET
