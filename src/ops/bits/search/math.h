// The orders in which search and rescore rank rows, and in which search visits them.
#pragma once

#include <cstdint>

#include "rabbet/detail/arithmetic.h"
#include "rabbet/search.h"

namespace rabbet::detail {

/// A distance above an id, so that the smaller key is the better neighbour and no two are equal.
/// A query's bound is a key that at least k rows are known to be under, or kNoBound.
using Key = uint64_t;

inline constexpr int kIdBits = 39;
inline constexpr Key kNoBound = Key{bits::kMaxBits + 1} << kIdBits;
static_assert(bits::kMaxCodes < int64_t{1} << kIdBits);

RABBET_HOST_DEVICE Key make_key(int32_t distance, int64_t id) {
  return (static_cast<Key>(distance) << kIdBits) + id;
}
RABBET_HOST_DEVICE int32_t distance_of(Key key) { return static_cast<int32_t>(key >> kIdBits); }
RABBET_HOST_DEVICE int64_t id_of(Key key) {
  return static_cast<int64_t>(key & ((Key{1} << kIdBits) - 1));
}

/// Rows from `first_id` on can be under the bound only at distances below this. Leaving out the
/// ties that must lose is what keeps equal codes fast.
RABBET_HOST_DEVICE int32_t distance_limit(Key bound, int64_t first_id) {
  return distance_of(bound) + (first_id < id_of(bound) ? 1 : 0);
}

template <class Index>
RABBET_HOST_DEVICE Index wrapped_sum(Index a, Index b, Index modulus) {
  return a + b < modulus ? a + b : a + b - modulus;
}

/// A cycle through all tiles in steps of about 0.618 of their number. Any stretch of it is spread
/// evenly over the rows, so the bound that it gives is tight however they are sorted.
struct TileOrder {
  int64_t count;
  int64_t step;

  [[nodiscard]] RABBET_HOST_DEVICE int64_t after(int64_t tile) const {
    return wrapped_sum(tile, step, count);
  }

  /// The tile at a place in the cycle. It multiplies by doubling, as place * step may not fit in 64
  /// bits.
  [[nodiscard]] RABBET_HOST_DEVICE int64_t at(int64_t place) const {
    int64_t tile = 0;
    for (TileOrder power = *this; place > 0; place /= 2, power.step = power.after(power.step)) {
      if (place % 2 != 0) tile = power.after(tile);
    }
    return tile;
  }
};

/// One of rescore's candidates. The smaller is the better.
struct alignas(16) Scored {
  static constexpr uint32_t kNaN = UINT32_MAX - 1;
  static constexpr uint32_t kSkipped = UINT32_MAX;

  uint32_t order;
  int64_t id;

  RABBET_HOST_DEVICE static Scored skipped() { return {kSkipped, -1}; }

  /// Adding zero makes -0.0 tie with 0.0.
  RABBET_HOST_DEVICE static Scored of(float score, int64_t id) {
    return {score == score ? reversed(bit_cast<uint32_t>(score + 0.0F)) : kNaN, id};
  }

  [[nodiscard]] RABBET_HOST_DEVICE float score() const {
    if (order == kSkipped) return -__builtin_huge_valf();
    return bit_cast<float>(order == kNaN ? 0x7fc00000U : reversed(order));
  }

  RABBET_HOST_DEVICE bool operator<(const Scored& other) const {
    return order != other.order ? order < other.order : id < other.id;
  }

 private:
  /// Turns a float's bits into an integer that falls as the float rises, and back again.
  RABBET_HOST_DEVICE static uint32_t reversed(uint32_t bits) {
    return bits >> 31 != 0 ? bits : bits ^ 0x7fffffff;
  }
};

}  // namespace rabbet::detail
