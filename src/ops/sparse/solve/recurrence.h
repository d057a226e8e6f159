// The passes of the conjugate gradient method.
//
// A run solves A d = (b - A x) / scale for a correction d, from d = 0. The scale is a power of two
// near that residual's norm, so the dot products neither overflow nor underflow, whatever the size
// of b. And x is rounded only once for each run.
//
//   kStart      r, z and p from the true residual
//   kCurvature  p . A p, and from it the length of the step
//   kMove       the next d, r and z
//   kTurn       the next p
//   kAim        after kStart, with a preconditioner that runs apart: p and r . z from its z
//   kWeigh      likewise after kMove: ends the step with that z
//   kOverlap    the sum of z times the r before it, which is 0 for a symmetric matrix
//   kCorrect    to += scale * from, where `from` is a correction
#pragma once

#include <cstdint>

#include "ops/sparse/solve/kernels.h"

namespace rabbet::detail {

/// A record is held once r . r has risen to this many times the record's.
inline constexpr double kRebound = 256;

template <class T, Pass kPass>
class RecurrencePass : VectorPass<T> {
 public:
  static constexpr int kSums =
      kPass == Pass::kStart || kPass == Pass::kMove || kPass == Pass::kAim || kPass == Pass::kWeigh
          ? 2
      : kPass == Pass::kCurvature || kPass == Pass::kOverlap ? 1
                                                             : 0;
  /// Whether it belongs to a step, and so is left out once the recurrence has ended.
  static constexpr bool kInStep =
      kPass == Pass::kCurvature || kPass == Pass::kMove || kPass == Pass::kTurn;

  RABBET_HOST_DEVICE explicit RecurrencePass(const SolveProblem& problem) : problem_(problem) {
    const SolveState& state = *problem.state;
    if constexpr (kPass == Pass::kTurn) factor_ = static_cast<T>(state.beta);
    if constexpr (kPass == Pass::kMove) {
      factor_ = static_cast<T>(state.alpha);
      latest_ = problem.corrections[state.latest];
      next_ = problem.corrections[1 - state.record.vector];
    }
  }

  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t line, double* sums) const {
    const SolveProblem& s = problem_;
    if constexpr (kPass == Pass::kStart) {
      const auto r = [&](int64_t j) { return static_cast<T>(s.residual[j] * s.inverse_scale); };
      at(s.p, i) = precondition(i, line, r, s.r, sums);
      at(s.corrections[0], i) = 0;
    } else if constexpr (kPass == Pass::kCurvature) {
      if (s.is_fixed(i)) at(s.q, i) = 0;
      sums[0] += static_cast<double>(at(s.p, i)) * at(s.q, i);
    } else if constexpr (kPass == Pass::kMove) {
      const T d = at(latest_, i) + factor_ * at(s.p, i);
      const auto r = [&](int64_t j) { return at(s.r, j) - factor_ * at(s.q, j); };
      at(s.z, i) = precondition(i, line, r, s.next_r, sums);
      at(next_, i) = d;
    } else if constexpr (kPass == Pass::kTurn) {
      at(s.p, i) = at(s.z, i) + factor_ * at(s.p, i);
    } else if constexpr (kPass == Pass::kAim || kPass == Pass::kWeigh) {
      const double r = at(kPass == Pass::kAim ? s.r : s.next_r, i);
      const T z = s.is_fixed(i) ? 0 : at(s.z, i);
      at(kPass == Pass::kAim ? s.p : s.z, i) = z;
      sums[0] += r * r;
      sums[1] += r * z;
    } else if constexpr (kPass == Pass::kOverlap) {
      sums[0] += static_cast<double>(at(s.z, i)) * at(s.next_r, i);
    } else if (!s.is_fixed(i)) {
      at(s.to, i) = static_cast<T>(at(s.to, i) + s.scale * at(s.from, i));
    }
  }

  RABBET_HOST_DEVICE void finish(const double* sums) const {
    SolveState& state = *problem_.state;
    if constexpr (kPass == Pass::kStart) {
      state.r_dot_z = sums[1];
      state.steps = state.stopped = state.latest = 0;
      state.gain = 0;
      state.record = {0, 0, 0, sums[0], 0};
    } else if constexpr (kPass == Pass::kCurvature) {
      state.alpha = state.r_dot_z / sums[0];
      if (!is_positive_and_finite(sums[0]) ||
          !is_positive_and_finite(static_cast<T>(state.alpha))) {
        state.stopped = SolveState::kBrokeDown;
      }
    } else if constexpr (kPass == Pass::kMove) {
      // The last step needs no z.
      if (!problem_.preconditions_apart || sums[0] <= problem_.target)
        finish_move(sums[0], sums[1]);
    } else if constexpr (kPass == Pass::kAim) {
      state.r_dot_z = sums[1];
    } else if constexpr (kPass == Pass::kWeigh) {
      finish_move(sums[0], sums[1]);
    } else if constexpr (kPass == Pass::kOverlap) {
      state.totals[0] = sums[0];
    }
  }

 private:
  using VectorPass<T>::at;

  RABBET_HOST_DEVICE static bool is_positive_and_finite(double value) {
    return value > 0 && value * 0 == 0;
  }

  RABBET_HOST_DEVICE void finish_move(double r_dot_r, double r_dot_z) const {
    SolveState& state = *problem_.state;
    Record record = state.record;
    const int64_t step = state.steps + 1;
    const int32_t latest = 1 - record.vector;
    const double gain = state.gain + state.alpha * state.r_dot_z;
    record.held = record.step > problem_.seen_step &&
                  (record.held != 0 || r_dot_r > kRebound * record.r_dot_r);
    if (r_dot_r < record.r_dot_r && record.held == 0) record = {latest, 0, step, r_dot_r, gain};

    state.beta = r_dot_z / state.r_dot_z;
    state.r_dot_z = r_dot_z;
    state.steps = step;
    state.gain = gain;
    state.latest = latest;
    state.record = record;
    if (!is_positive_and_finite(r_dot_z)) state.stopped = SolveState::kBrokeDown;
    if (r_dot_r <= problem_.target) state.stopped = SolveState::kMet;
  }

  /// Stores r(i), adds to r . r and r . z, and returns z[i].
  template <class Residual>
  RABBET_HOST_DEVICE T precondition(int64_t i, int32_t line, const Residual& r, void* stored,
                                    double* sums) const {
    const T own = r(i);
    T z = own;
    if (problem_.inverses != nullptr) {
      const auto side = static_cast<int32_t>(problem_.matrix.block_rows);
      const T* inverse = static_cast<const T*>(problem_.inverses) + i * side;
      z = 0;
#ifdef __CUDA_ARCH__
      // Three at a time, so that a small block's loads are in flight together.
#pragma unroll 1
      for (int32_t first = 0; first < side; first += 3) {
#pragma unroll
        for (int32_t c = first; c < first + 3; ++c) {
          const int32_t within = smaller(c, side - 1);
          const T term = inverse[within] * r(i - line + within);
          z += c < side ? term : 0;
        }
      }
#else
      for (int32_t c = 0; c < side; ++c) z += inverse[c] * r(i - line + c);
#endif
    }
    at(stored, i) = own;
    sums[0] += static_cast<double>(own) * own;
    sums[1] += static_cast<double>(own) * z;
    return z;
  }

  const SolveProblem& problem_;
  T factor_ = 0;
  const void* latest_ = nullptr;
  void* next_ = nullptr;
};

}  // namespace rabbet::detail
