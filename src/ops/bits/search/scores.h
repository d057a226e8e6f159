// What a search can rank rows by. Every back end takes this arithmetic from here.
//
// A scan first works out a cheap cost for each pair of a query and a row, and compares it with a
// limit that follows from the query's bound. No row under the bound fails that test. Only the few
// that pass get their exact key.
#pragma once

#include "ops/bits/search/math.h"

namespace rabbet::detail {

enum class Measure : uint8_t { kHamming, kTanimoto, kEstimate };

/// The keys of Tanimoto distances and of estimates have 32 bits of order above a shorter id, which
/// keeps them under kNoBound.
struct FineKey {
  static constexpr int kIdBits = 31;
  static constexpr int64_t kMostRows = (int64_t{1} << kIdBits) - 1;

  RABBET_HOST_DEVICE static Key make(uint32_t order, int64_t id) {
    return (Key{order} << kIdBits) + id;
  }
  RABBET_HOST_DEVICE static uint32_t order(Key key) {
    return static_cast<uint32_t>(key >> kIdBits);
  }
  RABBET_HOST_DEVICE static int32_t id(Key key) { return static_cast<int32_t>(key & kMostRows); }
};
static_assert(bits::kMaxTanimotoCodes == FineKey::kMostRows);

/// The order of a fraction from 0 to 1 is a float of 4 exponent and 28 significand bits, rounded
/// down. Two fractions with denominators up to 2^14 differ by at least 2^-28, so it tells them
/// apart. None lies halfway between two float32 values, so it also rounds as the fraction does.
struct Fraction {
  static constexpr uint32_t kOne = 15U << 28;

  RABBET_HOST_DEVICE static uint32_t order(int32_t numerator, int32_t denominator) {
    if (numerator == 0) return 0;
    const double value = static_cast<double>(numerator) / denominator;
    return static_cast<uint32_t>((bit_cast<uint64_t>(value) - kDoubleBias) >> 24);
  }

  /// A number above every fraction of this order.
  RABBET_HOST_DEVICE static double above(uint32_t order) {
    return bit_cast<double>(((uint64_t{order} + 1) << 24) + kDoubleBias);
  }

  RABBET_HOST_DEVICE static float rounded(uint32_t order) {
    return order == 0 ? 0 : bit_cast<float>(((order + 16) >> 5) + kFloatBias);
  }

  /// The least order that rounds to more than `value`, which is not negative.
  RABBET_HOST_DEVICE static uint32_t first_past(float value) {
    if (value < 0x1p-14F) return 1;
    return ((bit_cast<uint32_t>(smaller(value, 1)) - kFloatBias) << 5) + 16;
  }

 private:
  static constexpr uint64_t kDoubleBias = uint64_t{1023 - 15} << 52;
  static constexpr uint32_t kFloatBias = (127 - 15) << 23;
};
static_assert(bits::kMaxTanimotoBits == 1 << 14);

/// A query's test under the Hamming or the Tanimoto distance, for one bound. With a and b the set
/// bits of the query and of a row, and c those in common, the cost is `scale * b - weight * c`.
///
/// A Hamming distance is a + b - 2 c. A Tanimoto distance is at most t when
/// b - c (2 - t) / (1 - t) <= -a, and the weight is that factor, scaled and rounded up.
struct alignas(16) Overlap {
  using Cost = int32_t;
  static constexpr int kDigits = 1;
  static constexpr int kDigitPlanes = 1;

  /// The term of a row that is masked or past the end. No limit admits its cost.
  static constexpr int32_t kExcludedTerm = 1 << 30;

  int32_t weight;
  int32_t limit;
  int32_t limit_with_ties;
  int32_t tying_rows;  ///< Ties can win only in tiles that start before this row.

  RABBET_HOST_DEVICE static int32_t term(Measure measure, int32_t row_ones) {
    return measure == Measure::kTanimoto ? kScale * row_ones : row_ones;
  }

  RABBET_HOST_DEVICE static Overlap of(Measure measure, Key bound, int32_t query_ones) {
    if (measure == Measure::kHamming) {
      const int32_t limit = distance_of(bound) - query_ones;
      if (id_of(bound) >= INT32_MAX) return {2, limit + 1, limit + 1, INT32_MAX};
      return {2, limit, limit + 1, static_cast<int32_t>(id_of(bound))};
    }
    // This admits every row, and still ranks the nearer ones first, which the seeding round needs.
    constexpr Overlap kOpen = {3 * kScale, 2 * kLargestTerm, 2 * kLargestTerm, 0};
    if (bound == kNoBound) return kOpen;
    const uint32_t order = FineKey::order(bound);
    const int32_t most_weight = kExcludedTerm / 2 / larger(query_ones, 1);
    // Sparse codes often share no bit with most rows, and so tie with them at 1.
    if (order == Fraction::kOne && most_weight > kLargestTerm) {
      return {most_weight, query_ones == 0 ? 1 : 0, kOpen.limit, FineKey::id(bound)};
    }
    const auto similarity = static_cast<float>(1 - Fraction::above(order));
    if (similarity <= 0) return kOpen;
    // The last factor outweighs the roundings.
    const float weight = (kScale + kScale / similarity) * (1 + 0x1p-20F);
    if (weight + 1 >= static_cast<float>(most_weight)) return kOpen;
    const int32_t limit = 1 - kScale * query_ones;
    return {static_cast<int32_t>(weight) + 1, order == 0 ? INT32_MIN : limit, limit,
            FineKey::id(bound)};
  }

  [[nodiscard]] RABBET_HOST_DEVICE Cost limit_from(int64_t first_row) const {
    return first_row < tying_rows ? limit_with_ties : limit;
  }

  [[nodiscard]] RABBET_HOST_DEVICE Cost cost(int32_t term, int32_t common) const {
    return term - weight * common;
  }

  RABBET_HOST_DEVICE static Key key(Measure measure, int32_t query_ones, int32_t term,
                                    int32_t common, int64_t row) {
    if (measure == Measure::kHamming) return make_key(query_ones + term - 2 * common, row);
    const int32_t either = query_ones + term / kScale - common;
    return FineKey::make(Fraction::order(either - common, either), row);
  }

 private:
  static constexpr int32_t kScale = 256;
  static constexpr int32_t kLargestTerm = kScale * bits::kMaxTanimotoBits;
};

/// What an index stores for a row besides its signs. NaN marks a row that no search may find.
struct alignas(8) RowFactors {
  float length;  ///< Scales the signs, so that they estimate the row's residual.
  float shift;   ///< The part of the cost that the signs have no share in.
};

/// A query of an index, which has one of nine levels for each element of a row's code.
///
/// A level is two ternary digits, and a digit is the sum of two planes of signs: the planes weigh
/// 1, 1, 3 and 3. Tensor cores add two planes into one sum at no cost, and give each thread two
/// sums for a code, so a thread can finish an estimate alone.
struct Estimate {
  using Cost = float;
  static constexpr int kDigits = 2;
  static constexpr int kDigitPlanes = 2;
  static constexpr int kPlanes = kDigits * kDigitPlanes;
  static constexpr int kBase = kDigitPlanes + 1;
  static constexpr int kTopLevel = kBase * kBase - 1;  ///< Also the sum of the planes' weights.

  float step;
  float shift_weight;
  float constant;
  /// The planes' weighted set bits, less `middle`. It is a whole number.
  float offset;

  /// The weighted Hamming distance from the planes to a code that is unrelated to them.
  RABBET_HOST_DEVICE static int32_t middle(int64_t code_bytes) {
    return static_cast<int32_t>(kTopLevel * 8 / 2 * code_bytes);
  }

  /// `excess` is the row's weighted Hamming distance from the planes, less `middle`.
  [[nodiscard]] RABBET_HOST_DEVICE Cost cost(int32_t excess, float length, float shift) const {
    return __builtin_fmaf(static_cast<float>(excess) * length, step,
                          __builtin_fmaf(shift_weight, shift, constant));
  }

  /// Adding zero makes -0.0 tie with 0.0.
  RABBET_HOST_DEVICE static Key key(Cost cost, int64_t row) {
    const auto word = bit_cast<uint32_t>(cost + 0.0F);
    return FineKey::make(word >> 31 != 0 ? ~word : word | 1U << 31, row);
  }

  RABBET_HOST_DEVICE static Cost cost_of(uint32_t order) {
    return bit_cast<float>(order >> 31 != 0 ? order & ~(1U << 31) : ~order);
  }

  /// For the bound 0 this is NaN, which admits nothing.
  RABBET_HOST_DEVICE static Cost limit_from(Key bound, int64_t first_row) {
    if (bound == kNoBound) return __builtin_huge_valf();
    return cost_of(FineKey::order(bound) + (first_row < FineKey::id(bound) ? 1 : 0));
  }
};

/// The rows of bits that make up one query.
RABBET_HOST_DEVICE constexpr int planes_of(Measure measure) {
  return measure == Measure::kEstimate ? Estimate::kPlanes : 1;
}

/// Where a search writes its results.
struct Neighbors {
  int32_t* distances;  ///< Under any measure but Hamming, the bits of floats.
  int64_t* ids;
  Measure measure;

  RABBET_HOST_DEVICE void write(int64_t place, Key key) const {
    if (measure == Measure::kHamming) {
      distances[place] = distance_of(key);
      ids[place] = id_of(key);
      return;
    }
    const uint32_t order = FineKey::order(key);
    distances[place] = bit_cast<int32_t>(measure == Measure::kTanimoto ? Fraction::rounded(order)
                                                                       : Estimate::cost_of(order));
    ids[place] = FineKey::id(key);
  }

  /// Writes one result from `count` sorted keys, or a filler if there are too few.
  RABBET_HOST_DEVICE void write(int64_t first_place, int rank, const Key* keys, int count) const {
    if (rank < count) return write(first_place + rank, keys[rank]);
    distances[first_place + rank] =
        measure == Measure::kHamming ? INT32_MAX : bit_cast<int32_t>(__builtin_huge_valf());
    ids[first_place + rank] = -1;
  }
};

}  // namespace rabbet::detail
