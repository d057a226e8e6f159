// Muon's three passes, as functors of the multi-tensor engine.
#pragma once

#include "ops/optim/math.h"
#include "ops/optim/matrices/kernels.h"

namespace rabbet::detail::RABBET_TARGET {

struct MatrixRecords {
  const MatrixRecord* records;

  [[nodiscard]] MatrixRecord record(int64_t matrix) const { return records[matrix]; }
};

RABBET_HOST_DEVICE float step_of(const MatrixRecord& record) {
  return record.counter == nullptr ? 0.0F : *record.counter;
}

/// The arithmetic that the first two passes share, so that both see the same direction.
template <class C>
class Momentum {
 public:
  explicit Momentum(const MatrixProblem& problem)
      : scalars_(problem.scalars),
        max_grad_norm_(static_cast<C>(problem.options.max_grad_norm)),
        factor_(problem.options.maximize ? -1 : 1),
        kept_(static_cast<C>(problem.rule.momentum)),
        weight_(static_cast<C>(1 - problem.rule.momentum)),
        nesterov_(problem.rule.nesterov) {}

  [[nodiscard]] RABBET_HOST_DEVICE bool skips() const {
    return StepGate{scalars_.found_inf, scalars_.grad_norm}.skips();
  }

  RABBET_HOST_DEVICE void begin() { factor_ *= gradient_factor(scalars_, max_grad_norm_); }

  /// Moves the buffer towards the gradient, and returns the direction.
  RABBET_HOST_DEVICE C advance(C& buffer, C grad) const {
    const C fresh = times(weight_, times(grad, factor_));
    buffer = times_plus(kept_, buffer, fresh);
    const C ahead = times_plus(kept_, buffer, fresh);
    return nesterov_ != 0 ? ahead : buffer;
  }

 private:
  StepScalars scalars_;
  C max_grad_norm_;
  C factor_;
  C kept_;
  C weight_;
  C nesterov_;
};

template <class C>
struct Measure {
  using Sum = double;
  static constexpr int kBlocksPerSm = 3;

  Momentum<C> momentum;

  RABBET_HOST_DEVICE static Sum identity() { return 0; }
  RABBET_HOST_DEVICE static Sum combine(Sum a, Sum b) { return a + b; }

  RABBET_HOST_DEVICE void begin(int64_t /*matrix*/) { momentum.begin(); }
  RABBET_HOST_DEVICE Sum operator()(C buffer, C grad) const {
    const double direction = momentum.advance(buffer, grad);
    return direction * direction;
  }
};

/// Gradients are stored as T.
template <class T, Precision kPrecision>
class Direct {
 public:
  using C = Compute<T>;
  static constexpr int kBlocksPerSm = sizeof(T) == 8 ? 2 : 3;
  static constexpr bool kIsGated = true;
  static constexpr bool kTakesPosition = true;

  explicit Direct(const MatrixProblem& problem)
      : momentum_(problem),
        sums_(problem.sums),
        eps_(static_cast<C>(problem.rule.eps)),
        seed_(problem.options.seed) {}

  [[nodiscard]] RABBET_HOST_DEVICE bool skips() const { return momentum_.skips(); }

  RABBET_HOST_DEVICE void begin(int64_t matrix, const MatrixRecord& record) {
    momentum_.begin();
    // Even with an eps of 0 the scale stays finite, so that a direction of zeros stays zeros.
    const auto norm = static_cast<C>(square_root(sums_[matrix]));
    scale_ = 1 / larger_or_nan(norm, larger(eps_, kLeastNorm));
    if constexpr (kPrecision == Precision::kStochastic) {
      dice_ = Dice(seed_, step_of(record), record.parameter);
    }
  }

  RABBET_HOST_DEVICE void operator()([[maybe_unused]] Position at, C& buffer, float& direction,
                                     C grad) const {
    direction = static_cast<float>(times(momentum_.advance(buffer, grad), scale_));
    if constexpr (kPrecision == Precision::kStochastic) {
      buffer = round_at_random<T>(buffer, dice_.roll(at.value).moments[0]);
    }
  }

 private:
  static constexpr C kLeastNorm = std::numeric_limits<C>::min();

  Momentum<C> momentum_;
  const double* sums_;
  C eps_;
  uint64_t seed_;
  Dice dice_;
  C scale_ = 0;
};

/// The step of any other rule, with the direction for a gradient and no moments.
template <class T, Precision kPrecision>
class Descend : public Step<rules::Muon, T, kPrecision> {
 public:
  using Base = Step<rules::Muon, T, kPrecision>;
  using C = Compute<T>;
  static constexpr int kBlocksPerSm = sizeof(T) == 8 ? 2 : 3;

  /// The direction is neither unscaled nor clipped. The norm is passed on since it gates the step.
  explicit Descend(const MatrixProblem& problem)
      : Base(problem.rule,
             {.lr = problem.options.lr,
              .ema_decay = problem.options.ema_decay,
              .seed = problem.options.seed},
             {.lr = problem.scalars.lr,
              .grad_scale = {},
              .found_inf = problem.scalars.found_inf,
              .grad_norm = problem.scalars.grad_norm}) {}

  RABBET_HOST_DEVICE void begin(int64_t /*matrix*/, const MatrixRecord& record) {
    Base::begin(record.parameter, step_of(record));
    lr_factor_ = static_cast<C>(record.lr_factor);
  }

  RABBET_HOST_DEVICE void operator()(Position at, C& param, float direction, auto&... state) const {
    Base::operator()(at, param, times(C{direction}, lr_factor_), state...);
  }

 private:
  C lr_factor_ = 0;
};

/// Direction is the type of direction_dtype() on the Runner's device.
template <class Runner, class Direction>
void pass_over_matrices_with(MatrixPass pass, const MatrixProblem& problem, const TypedBatch& batch,
                             void* stream) {
  const MatrixRecords records{problem.records};
  // The last list of the first two passes is the gradient, which has the parameter's dtype.
  const DType dtype = pass == MatrixPass::kDescend ? batch.dtype : batch.last_dtype;
  const auto run = [&]<class T, Precision kPrecision, class... Master>() {
    using Stored = MomentOf<T, kPrecision>;
    switch (pass) {
      case MatrixPass::kMeasure:
        return Runner::template reduce<Read<Stored>, Read<T>>(
            Measure<Compute<T>>{Momentum<Compute<T>>(problem)}, batch.entries, problem.partials,
            problem.sums, stream);
      case MatrixPass::kDirect:
        return Runner::template apply<Update<Stored>, Write<Direction>, Read<T>>(
            Direct<T, kPrecision>(problem), records, batch.entries, stream);
      case MatrixPass::kDescend:
        return Runner::template apply<Update<T>, Read<Direction>, EmaList<T>, Master...>(
            Descend<T, kPrecision>(problem), records, batch.entries, stream);
    }
  };
  visit_precision(dtype, problem.options.precision, run);
}

}  // namespace rabbet::detail::RABBET_TARGET
