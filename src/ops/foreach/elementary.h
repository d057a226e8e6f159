// The C library's functions on the CPU's vectors. The GPU takes those of the same names from CUDA.
//
// Each reduces its argument to a short interval, and evaluates a polynomial of series.h there. A
// function of several cases computes them all, and selects. None needs a fused multiply-add.
#pragma once

#include "ops/foreach/trigonometry.h"

namespace rabbet::detail::RABBET_TARGET::elementary {

/// A number with twice the digits, as a sum whose second term is below the first one's last place.
template <class V>
struct Doubled {
  V high;
  V low = {};
};

/// For |a| >= |b|, or a = 0.
template <class V>
RABBET_HOST_DEVICE Doubled<V> operator+(Doubled<V> a, Doubled<V> b) {
  const V sum = a.high + b.high;
  return {sum, a.high - sum + b.high + (a.low + b.low)};
}

template <class V>
RABBET_HOST_DEVICE Doubled<V> operator*(Doubled<V> a, Doubled<V> b) {
  // Products of halves of the digits are exact, and so give the rounding error of the whole.
  const auto upper_half = [](V x) {
    constexpr int kDropped = kFractionBits<V> / 2 + 1;
    return bit_cast<V>(bits_of(x) >> kDropped << kDropped);
  };
  const V a1 = upper_half(a.high);
  const V b1 = upper_half(b.high);
  const V a2 = a.high - a1;
  const V b2 = b.high - b1;
  const V product = a.high * b.high;
  const V error = a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2;
  return {product, error + (a.high * b.low + a.low * b.high)};
}

/// NaN stays NaN.
template <class V>
RABBET_HOST_DEVICE V at_most(V x, V limit) {
  return x > limit ? limit : x;
}

template <class V>
RABBET_HOST_DEVICE V at_least(V x, V limit) {
  return x < limit ? limit : x;
}

/// The first part is short enough for its product with any exponent to be exact.
template <class V>
RABBET_HOST_DEVICE Doubled<V> ln_2() {
  return {all<V>(0x1.62e8p-1, 0x1.62e42fefa4p-1), all<V>(-0x1.e8082ep-16, -0x1.8432a1b0e2634p-43)};
}

inline constexpr double kLog2E = 1.44269504088896340736;

template <class V>
RABBET_HOST_DEVICE V exponent_bias() {
  return all<V>(127, 1023);
}

/// 2^n, for a whole n that gives a normal number.
template <class V>
RABBET_HOST_DEVICE V two_to(V n) {
  return bit_cast<V>(bits_of(n + (rounder<V>() + exponent_bias<V>())) << kFractionBits<V>);
}

/// A power of e, as (1 + excess) * 2^exponent.
template <class V>
struct Exponential {
  V exponent;
  V excess;

  /// e^(x + correction), for a correction below the last place of x.
  RABBET_HOST_DEVICE static Exponential of(V x, V correction = -V{}) {
    x = at_least(at_most(x, limit()), -limit());
    const V exponent = multiply_add(x, all<V>(kLog2E), rounder<V>()) - rounder<V>();
    const V rest = multiply_add(exponent, -ln_2<V>().high, x) +
                   multiply_add(exponent, -ln_2<V>().low, correction);
    return {exponent, multiply_add(rest * rest, exp_series(rest), rest)};
  }

  /// Well past overflow and underflow, but with half the exponent still in range.
  RABBET_HOST_DEVICE static V limit() { return all<V>(160, 1400); }

  /// The power of 2 is applied in two halves, so that the result may be infinite or subnormal.
  [[nodiscard]] RABBET_HOST_DEVICE V times(V factor) const {
    const V half = multiply_add(exponent, all<V>(0.5), rounder<V>()) - rounder<V>();
    return multiply_add(excess, factor, factor) * two_to(half) * two_to(exponent - half);
  }
};

template <class V>
RABBET_HOST_DEVICE V exp(V x) {
  return Exponential<V>::of(x).times(all<V>(1));
}

template <class V>
RABBET_HOST_DEVICE V expm1(V x) {
  const auto power = Exponential<V>::of(at_least(at_most(x, all<V>(89, 710)), all<V>(-40)));
  // Half the result is computed, since 2^exponent may overflow where the result does not.
  const V half = two_to(power.exponent - 1);
  const V result = 2 * multiply_add(half, power.excess, half - all<V>(0.5));
  return fabs(x) < all<V>(0x1p-60) ? x : result;
}

template <class V>
RABBET_HOST_DEVICE V cosh(V x) {
  const V half = Exponential<V>::of(fabs(x)).times(all<V>(0.5));
  return half + all<V>(0.25) / half;
}

template <class V>
RABBET_HOST_DEVICE V sinh(V x) {
  const V size = fabs(x);
  const V half = Exponential<V>::of(size).times(all<V>(0.5));
  const V near_zero = multiply_add(size * (x * x), sinh_series(x * x), size);
  return times_sign_of(size < 1 ? near_zero : half - all<V>(0.25) / half, x);
}

template <class V>
RABBET_HOST_DEVICE V tanh(V x) {
  const V grown = expm1(2 * at_most(fabs(x), all<V>(20)));
  return times_sign_of(grown / (grown + 2), x);
}

/// A positive finite number, as (1 + excess) * 2^exponent with 1 + excess within sqrt(2) of 1.
template <class V>
RABBET_HOST_DEVICE Exponential<V> take_apart(V x) {
  const auto is_tiny = x < all<V>(0x1p-126, 0x1p-1022);
  const V normal = is_tiny ? x * all<V>(0x1p60) : x;
  const auto one = bits_of(all<V>(1));
  const auto biased =
      (bits_of(normal) + (one - bits_of(all<V>(0.70710678118654752)))) >> kFractionBits<V>;
  const V exponent =
      bit_cast<V>(biased | bits_of(rounder<V>())) - (rounder<V>() + exponent_bias<V>());
  return {is_tiny ? exponent - 60 : exponent,
          bit_cast<V>(bits_of(normal) + one - (biased << kFractionBits<V>)) - 1};
}

/// Gives `logarithm` for a positive finite x, and what the logarithm is for any other.
template <class V>
RABBET_HOST_DEVICE V with_special_logarithms(V x, V logarithm) {
  const V at_the_ends = x == 0 ? all<V>(-kInfinite) : x < all<V>(kInfinite) ? logarithm : x;
  return x < 0 ? all<V>(kNotANumber) : at_the_ends;
}

/// The logarithm in a base in which those of 2 and e are as given.
template <class V>
RABBET_HOST_DEVICE V log_in_base(V x, Doubled<V> of_2, double of_e) {
  // ln(1 + excess) is 2 atanh(s), whose first term 2s equals excess - s * excess.
  const auto [exponent, excess] = take_apart(x);
  const V s = excess / (2 + excess);
  const V natural = multiply_add(s, multiply_add(2 * s * s, atanh_series(s * s), -excess), excess);
  const V small_part = multiply_add(natural, all<V>(of_e), exponent * of_2.low);
  return with_special_logarithms(x, multiply_add(exponent, of_2.high, small_part));
}

template <class V>
RABBET_HOST_DEVICE V log(V x) {
  return log_in_base(x, ln_2<V>(), 1);
}

template <class V>
RABBET_HOST_DEVICE V log2(V x) {
  return log_in_base(x, {all<V>(1)}, kLog2E);
}

template <class V>
RABBET_HOST_DEVICE V log10(V x) {
  const Doubled<V> of_2{all<V>(0x1.344p-2, 0x1.34413509f8p-2),
                        all<V>(0x1.3509f8p-18, -0x1.80433b83b532ap-44)};
  return log_in_base(x, of_2, 0.43429448190325182765);
}

template <class V>
RABBET_HOST_DEVICE V log1p(V x) {
  const V sum = 1 + x;
  const V lost = x - (sum - 1);
  const V logarithm = log(sum);
  return sum == 1 ? x : fabs(logarithm) < all<V>(kInfinite) ? logarithm + lost / sum : logarithm;
}

/// ln(x) with ten more bits than a V has. In a power, the exponent multiplies its error.
template <class V>
RABBET_HOST_DEVICE Doubled<V> precise_log(V x) {
  using D = Doubled<V>;
  const auto [exponent, excess] = take_apart(x);
  const D divisor = D{all<V>(2)} + D{excess};
  D s{excess / divisor.high};
  const D back = s * divisor;
  s.low = (excess - back.high - back.low) / divisor.high;
  const D square = s * s;
  const D third = D{all<V>(1.0 / 3), all<V>(-0x1.555556p-27, 0x1.5555555555555p-56)} +
                  D{square.high * precise_atanh_series(square.high)};
  const D atanh = s + s * square * third;
  const D sum =
      D{exponent * ln_2<V>().high, exponent * ln_2<V>().low} + D{2 * atanh.high, 2 * atanh.low};
  const D tidy = D{sum.high} + D{sum.low};
  return {with_special_logarithms(x, tidy.high), tidy.low};
}

/// x^y for x >= 0, except that 1^inf, 0^0 and inf^0 are NaN.
template <class V>
RABBET_HOST_DEVICE V positive_power(V x, V y) {
  const auto [high, low] = Doubled<V>{y} * precise_log(x);
  const V correction = fabs(high) < Exponential<V>::limit() ? low : V{};
  return Exponential<V>::of(high, correction).times(all<V>(1));
}

template <class V>
RABBET_HOST_DEVICE V pow(V x, V y) {
  const V one = all<V>(1);
  const V size = fabs(x);
  const V power = (size == 1) | (y == 0) ? one : positive_power(size, y);
  const V half = y * all<V>(0.5);
  const V for_whole_y = rint(half) == half ? power : times_sign_of(power, x);
  const V for_other_y = (x < 0) & (size < all<V>(kInfinite)) ? all<V>(kNotANumber) : power;
  return rint(y) == y ? for_whole_y : for_other_y;
}

/// asin(|x|) up to 1/2. Above that it is asin(sqrt((1 - |x|) / 2)), which is half of acos(|x|).
template <class V>
RABBET_HOST_DEVICE V folded_asin(V x) {
  const V size = fabs(x);
  const auto is_folded = size > all<V>(0.5);
  const V square = is_folded ? (1 - size) * all<V>(0.5) : x * x;
  const V sine = is_folded ? sqrt(square) : size;
  return multiply_add(sine * square, asin_series(square), sine);
}

template <class V>
RABBET_HOST_DEVICE V asin(V x) {
  const V angle = folded_asin(x);
  return times_sign_of(fabs(x) > all<V>(0.5) ? all<V>(kPi / 2) - 2 * angle : angle, x);
}

template <class V>
RABBET_HOST_DEVICE V acos(V x) {
  const V angle = times_sign_of(folded_asin(x), x);
  const V near_the_ends = 2 * angle + (x < 0 ? all<V>(kPi) : V{});
  return fabs(x) > all<V>(0.5) ? near_the_ends : all<V>(kPi / 2) - angle;
}

template <class V>
RABBET_HOST_DEVICE V atan(V x) {
  const V size = fabs(x);
  const V slope = size > 1 ? 1 / size : size;
  const V angle = multiply_add(slope * (slope * slope), atan_series(slope * slope), slope);
  return times_sign_of(size > 1 ? all<V>(kPi / 2) - angle : angle, x);
}

template <class V>
RABBET_HOST_DEVICE V erfc(V x) {
  const V size = at_most(fabs(x), all<V>(11, 28));  // The tail is 0 from there on.
  const auto [high, low] = Doubled<V>{-size} * Doubled<V>{size};
  const V scaled = erfc_series((size - 3) / (size + 3)) / (1 + 2 * size);
  const V tail = Exponential<V>::of(high, low).times(scaled);
  return x < 0 ? 2 - tail : tail;
}

template <class V>
RABBET_HOST_DEVICE V erf(V x) {
  const V size = fabs(x);
  const V near_zero = multiply_add(size, erf_series(x * x), size);
  // erf(6) rounds to 1, and stopping there avoids subnormal tails, which are slow. Beside 1 the
  // tail needs fewer digits than erfc gives it.
  const V far = at_most(size, all<V>(6));
  const V tail = Exponential<V>::of(-far * far).times(erf_tail_series(1 / far - all<V>(0.5)));
  return times_sign_of(size < 1 ? near_zero : 1 - tail, x);
}

/// For x >= 0. One logarithm serves both Stirling's series and the small arguments.
template <class V>
RABBET_HOST_DEVICE V positive_lgamma(V x) {
  // Whole steps lead from a small x to within 1/2 of 2, and each brings a factor.
  const V whole = rint(x);
  V factors = whole == 0 ? x * (x + 1) : whole == 1 ? x : all<V>(1);
  for (int step = 1; step <= 4; ++step) {
    factors = whole >= all<V>(step + 2) ? factors * (x - all<V>(step)) : factors;
  }
  const auto is_large = whole > 6;
  const V logarithm = log(is_large ? x : factors);
  const V small =
      multiply_add(x - whole, lgamma_series(x - whole), whole < 2 ? -logarithm : logarithm);
  const V inverse = 1 / x;
  const V tail = multiply_add(inverse, stirling_series(inverse * inverse),
                              all<V>(0.41893853320467274178));  // (ln(2 pi) - 1) / 2
  return is_large ? multiply_add(x - all<V>(0.5), logarithm - 1, tail) : small + 0;
}

template <class V>
RABBET_HOST_DEVICE V lgamma(V x) {
  const V size = fabs(x);
  const V positive = positive_lgamma(size);
  // Nearer to 0 the sign makes no difference, and the product below would underflow.
  const auto reflects = (x < all<V>(-0x1p-60)) & (positive < all<V>(kInfinite));
  if (!any_lane(reflects)) return positive;
  // |gamma(-x) gamma(x)| is pi / |x sin(pi x)|.
  const V half_angle = fabs(x - rint(x)) * all<V>(kPi / 2);
  const V sine_over_pi = sin_near_zero(half_angle) * cos_near_zero(half_angle) * all<V>(2 / kPi);
  return reflects ? -log(size * sine_over_pi) - positive : positive;
}

}  // namespace rabbet::detail::RABBET_TARGET::elementary
