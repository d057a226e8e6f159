// An optimizer's step as a functor of the multi-tensor engine: a rule, inside what all rules share.
//
// Only the rule, the dtype and the precision choose a kernel. The other options are optional lists
// and selects, which on a GPU cost nothing beside the traffic to memory.
#pragma once

#include <cmath>

#include "ops/optim/kernels.h"
#include "ops/optim/rounding.h"
#include "rabbet/multi_tensor_apply.h"

namespace rabbet::detail::RABBET_TARGET {

using optim::Precision;

template <class C>
RABBET_HOST_DEVICE C value_or(const Strided& scalar, C otherwise) {
  return scalar.data == nullptr ? otherwise : load_float<C>(scalar.data, scalar.dtype, 0);
}

struct StepGate {
  Strided found_inf;
  Strided grad_norm;

  [[nodiscard]] RABBET_HOST_DEVICE bool skips() const {
    const double norm = value_or(grad_norm, 0.0);
    return value_or(found_inf, 0.0F) != 0 || norm - norm != 0;
  }
};

template <class C>
class AdamRule {
 public:
  explicit AdamRule(const StepProblem& problem)
      : log_beta1_(static_cast<C>(std::log(problem.beta1))),
        log_beta2_(static_cast<C>(std::log(problem.beta2))),
        from_start_(problem.beta1 > 0.5),
        weight1_(static_cast<C>(from_start_ ? 1 - problem.beta1 : -problem.beta1)),
        weight2_(static_cast<C>(1 - problem.beta2)),
        beta2_(static_cast<C>(problem.beta2)),
        eps_(static_cast<C>(problem.eps)),
        decoupled_decay_(static_cast<C>(problem.decoupled ? problem.weight_decay : 0)),
        amsgrad_(problem.amsgrad) {}

  RABBET_HOST_DEVICE void begin(C lr, float step) {
    kept_ = times_plus(-lr, decoupled_decay_, C{1});
    step_size_ = lr / one_less_exp(step * log_beta1_);
    correction2_ = 1 / square_root(one_less_exp(step * log_beta2_));
  }

  RABBET_HOST_DEVICE void operator()(C& param, C grad, C& exp_avg, C& exp_avg_sq, C& most) const {
    // A lerp from the nearer end, so that beta1 = 0 is exact.
    exp_avg = times_plus(weight1_, grad - exp_avg, from_start_ != 0 ? exp_avg : grad);
    exp_avg_sq = times_plus(times(weight2_, grad), grad, times(beta2_, exp_avg_sq));
    const C running = larger_or_nan(most, exp_avg_sq);
    most = amsgrad_ != 0 ? running : exp_avg_sq;
    param =
        times_plus(-step_size_, over_root(exp_avg, most, correction2_, eps_), times(param, kept_));
  }

 private:
  /// 1 - e^x. Taken as 1 - beta^step, float32 would lose four digits of it to cancellation.
  RABBET_HOST_DEVICE static C one_less_exp(C x) {
    if constexpr (std::is_same_v<C, float>) {
      return -expm1f(x);
    } else {
      return -expm1(x);
    }
  }

  // Flags are of type C, since GCC does not vectorise a select on a bool from outside the loop.
  C log_beta1_;
  C log_beta2_;
  C from_start_;
  C weight1_;
  C weight2_;
  C beta2_;
  C eps_;
  C decoupled_decay_;
  C amsgrad_;
  C kept_ = 0;
  C step_size_ = 0;
  C correction2_ = 0;
};

template <class C>
class SgdRule {
 public:
  explicit SgdRule(const StepProblem& problem)
      : momentum_(static_cast<C>(problem.momentum)),
        weight_(static_cast<C>(problem.momentum == 0 ? 1 : 1 - problem.dampening)),
        nesterov_(problem.nesterov) {}

  RABBET_HOST_DEVICE void begin(C lr, float step) {
    lr_ = lr;
    kept_ = step == 1 ? 0 : momentum_;
    if (step == 1) weight_ = 1;
  }

  RABBET_HOST_DEVICE void operator()(C& param, C grad, C& buffer) const {
    buffer = times_plus(weight_, grad, times(kept_, kept_ != 0 ? buffer : 0));
    const C ahead = times_plus(momentum_, buffer, grad);
    param = times_plus(-lr_, nesterov_ != 0 ? ahead : buffer, param);
  }

 private:
  C momentum_;
  C weight_;
  C nesterov_;
  C kept_ = 0;
  C lr_ = 0;
};

/// Unscaling, clipping and L2 decay before the rule; rounding and the EMA after it.
template <template <class> class RuleOf, class T, Precision kPrecision>
class Step {
 public:
  using C = Compute<T>;
  static constexpr int kBlocksPerSm =
      sizeof(T) == 8                                                   ? 2
      : std::is_same_v<T, Float16> || kPrecision != Precision::kNative ? 3
                                                                       : 4;
  static constexpr bool kIsGated = true;
  static constexpr bool kTakesPosition = true;
  static constexpr bool kIsAdam = std::is_same_v<RuleOf<C>, AdamRule<C>>;

  Step(const StepProblem& problem, const StepScalars& scalars)
      : rule_(problem),
        scalars_(scalars),
        seed_(problem.seed),
        lr_(static_cast<C>(problem.lr)),
        max_grad_norm_(static_cast<C>(problem.max_grad_norm)),
        factor_(problem.maximize ? -1 : 1),
        l2_decay_(static_cast<C>(problem.decoupled ? 0 : problem.weight_decay)),
        ema_decay_(static_cast<C>(problem.ema_decay)),
        ema_weight_(static_cast<C>(1 - problem.ema_decay)) {}

  [[nodiscard]] RABBET_HOST_DEVICE bool skips() const {
    return StepGate{scalars_.found_inf, scalars_.grad_norm}.skips();
  }

  RABBET_HOST_DEVICE void begin(int64_t tensor, float step) {
    const C norm = value_or(scalars_.grad_norm, C{0});
    const C clip = smaller(max_grad_norm_ / (norm + static_cast<C>(1e-6)), 1);
    factor_ *= clip / value_or(scalars_.grad_scale, C{1});
    rule_.begin(value_or(scalars_.lr, lr_), step);
    if constexpr (kPrecision == Precision::kStochastic) dice_ = Dice(seed_, step, tensor);
  }

  /// `master` is there for kMaster alone.
  RABBET_HOST_DEVICE void operator()(Position at, C& param, C grad, C& exp_avg, C& exp_avg_sq,
                                     C& most, C& ema, auto&... master) const
    requires kIsAdam
  {
    C weight = start(param, master...);
    rule_(weight, gradient(grad, weight), exp_avg, exp_avg_sq, most);
    const Dice::Roll roll = dice_.roll(at.value);
    round_state(exp_avg, roll.first);
    // With the same bits, the maximum stays the larger.
    round_state(exp_avg_sq, roll.second);
    round_state(most, roll.second);
    finish(weight, roll.param, param, ema, master...);
  }

  RABBET_HOST_DEVICE void operator()(Position at, C& param, C grad, C& buffer, C& ema,
                                     auto&... master) const
    requires(!kIsAdam)
  {
    C weight = start(param, master...);
    rule_(weight, gradient(grad, weight), buffer);
    const Dice::Roll roll = dice_.roll(at.value);
    round_state(buffer, roll.first);
    finish(weight, roll.param, param, ema, master...);
  }

 private:
  RABBET_HOST_DEVICE static C nearest(C value) { return static_cast<C>(T(value)); }

  RABBET_HOST_DEVICE static C start(C param) { return param; }
  RABBET_HOST_DEVICE static C start(C param, C master) {
    return nearest(master) == param ? master : param;
  }

  [[nodiscard]] RABBET_HOST_DEVICE C gradient(C grad, C weight) const {
    return times_plus(l2_decay_, l2_decay_ != 0 ? weight : 0, times(grad, factor_));
  }

  RABBET_HOST_DEVICE static void round_state([[maybe_unused]] C& value,
                                             [[maybe_unused]] uint32_t random) {
    if constexpr (kPrecision == Precision::kStochastic) value = round_at_random<T>(value, random);
  }

  RABBET_HOST_DEVICE void finish(C weight, uint32_t random, C& param, C& ema,
                                 auto&... master) const {
    ((master = weight), ...);
    round_state(weight, random);
    param = weight;
    ema = times_plus(ema_weight_, nearest(weight), times(ema_decay_, ema));
  }

  RuleOf<C> rule_;
  StepScalars scalars_;
  uint64_t seed_;
  Dice dice_;
  C lr_;
  C max_grad_norm_;
  C factor_;
  C l2_decay_;
  C ema_decay_;
  C ema_weight_;
};

/// A float32 step with no EMA and no AMSGrad. On the CPU, the stores that stand in for those lists
/// leave room for fewer cache misses at once, which costs a quarter of the bandwidth.
template <template <class> class RuleOf>
class PlainStep : public Step<RuleOf, float, Precision::kNative> {
  using Full = Step<RuleOf, float, Precision::kNative>;

 public:
  using Full::Full;

  RABBET_HOST_DEVICE void operator()(Position at, auto&... values) const {
    float ema = 0;
    if constexpr (Full::kIsAdam) {
      float most = 0;
      Full::operator()(at, values..., most, ema);
    } else {
      Full::operator()(at, values..., ema);
    }
  }
};

template <class Runner, class T, Precision kPrecision, class... Master>
void step_typed(const StepProblem& problem, const StepScalars& scalars, Batch batch, void* stream) {
  using State = std::conditional_t<kPrecision == Precision::kMaster, float, T>;
  using OptionalState = List<State, true, true, true>;
  using Ema = List<Compute<T>, true, true, true>;
  if constexpr (std::is_same_v<Runner, CpuRunner> && std::is_same_v<T, float>) {
    if (!problem.has_ema && problem.rule == Rule::kSgd) {
      return Runner::template apply<Update<T>, Read<T>, OptionalState>(
          PlainStep<SgdRule>(problem, scalars), EntryCounters{}, batch, stream);
    }
    if (!problem.has_ema && !problem.amsgrad) {
      return Runner::template apply<Update<T>, Read<T>, Update<T>, Update<T>>(
          PlainStep<AdamRule>(problem, scalars), EntryCounters{}, batch, stream);
    }
  }
  if (problem.rule == Rule::kAdam) {
    Runner::template apply<Update<T>, Read<T>, Update<State>, Update<State>, OptionalState, Ema,
                           Master...>(Step<AdamRule, T, kPrecision>(problem, scalars),
                                      EntryCounters{}, batch, stream);
  } else {
    Runner::template apply<Update<T>, Read<T>, OptionalState, Ema, Master...>(
        Step<SgdRule, T, kPrecision>(problem, scalars), EntryCounters{}, batch, stream);
  }
}

template <class Runner>
void step_lists_with(const StepProblem& problem, const StepScalars& scalars,
                     const TypedBatch& batch, void* stream) {
  Runner::advance(EntryCounters{}, StepGate{scalars.found_inf, scalars.grad_norm}, batch.entries,
                  stream);
  visit_float(batch.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (problem.precision == Precision::kMaster) {
        return step_typed<Runner, T, Precision::kMaster, Update<float>>(problem, scalars,
                                                                        batch.entries, stream);
      }
      if (problem.precision == Precision::kStochastic) {
        return step_typed<Runner, T, Precision::kStochastic>(problem, scalars, batch.entries,
                                                             stream);
      }
    }
    step_typed<Runner, T, Precision::kNative>(problem, scalars, batch.entries, stream);
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
