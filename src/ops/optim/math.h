// An optimizer's step as a functor of the multi-tensor engine: a rule, inside what all rules share.
//
// Only the rule, the dtype and the precision choose a kernel. The other options become lists that
// may be absent, and selects, which on a GPU cost nothing beside the traffic to memory.
#pragma once

#include <utility>

#include "ops/optim/kernels.h"
#include "ops/optim/rounding.h"
#include "rabbet/multi_tensor_apply.h"

namespace rabbet::detail::RABBET_TARGET {

using optim::Precision;
using rules::times;
using rules::times_plus;

template <class C>
RABBET_HOST_DEVICE C value_or(const Strided& scalar, C otherwise) {
  return scalar.data == nullptr ? otherwise : load_float<C>(scalar.data, scalar.dtype, 0);
}

/// What a gradient is multiplied by, to unscale and to clip it.
template <class C>
RABBET_HOST_DEVICE C gradient_factor(const StepScalars& scalars, C max_grad_norm) {
  const C norm = value_or(scalars.grad_norm, C{0});
  const C clip = smaller(max_grad_norm / (norm + static_cast<C>(1e-6)), 1);
  return clip / value_or(scalars.grad_scale, C{1});
}

/// Skips a step after GradScaler has found an overflow, or if the norm is infinite or NaN.
struct StepGate {
  Strided found_inf;
  Strided grad_norm;

  [[nodiscard]] RABBET_HOST_DEVICE bool skips() const {
    const double norm = value_or(grad_norm, 0.0);
    return value_or(found_inf, 0.0F) != 0 || norm - norm != 0;
  }
};

template <class Rule, size_t kMoment>
inline constexpr int kDraw = Rule::kMoments[kMoment].draw;

/// The list of one moment, whose elements are stored as T.
template <class Rule, size_t kMoment, class T>
using MomentList = List<T, true, true, Rule::kMoments[kMoment].optional>;

/// Unscaling, clipping and L2 decay before the rule; rounding and the EMA after it. Parameters are
/// stored as T, and kMoment counts through the rule's moments.
template <class Rule, class T, Precision kPrecision, size_t... kMoment>
class Step {
 public:
  using C = Compute<T>;
  static constexpr int kBlocksPerSm =
      sizeof(T) == 8                                                   ? 2
      : std::is_same_v<T, Float16> || kPrecision != Precision::kNative ? 3
                                                                       : 4;
  static constexpr bool kIsGated = true;
  static constexpr bool kTakesPosition = true;

  Step(const Rule& rule, const StepOptions& options, const StepScalars& scalars)
      : update_(rule),
        scalars_(scalars),
        seed_(options.seed),
        lr_(static_cast<C>(options.lr)),
        max_grad_norm_(static_cast<C>(options.max_grad_norm)),
        factor_(options.maximize ? -1 : 1),
        l2_decay_(static_cast<C>(rule.l2_decay())),
        ema_decay_(static_cast<C>(options.ema_decay)),
        ema_weight_(static_cast<C>(1 - options.ema_decay)) {}

  [[nodiscard]] RABBET_HOST_DEVICE bool skips() const {
    return StepGate{scalars_.found_inf, scalars_.grad_norm}.skips();
  }

  RABBET_HOST_DEVICE void begin(int64_t tensor, float step) {
    factor_ *= gradient_factor(scalars_, max_grad_norm_);
    update_.begin(value_or(scalars_.lr, lr_), step);
    if constexpr (kPrecision == Precision::kStochastic) dice_ = Dice(seed_, step, tensor);
  }

  /// `state` is the moments, the EMA and, for Precision::kMaster, the master.
  RABBET_HOST_DEVICE void operator()(Position at, C& param, C grad, auto&... state) const {
    constexpr size_t kEma = sizeof...(kMoment);
    C* const kept[] = {&state...};
    C weight = param;
    if constexpr (kPrecision == Precision::kMaster) weight = start(param, *kept[kEma + 1]);
    update_(weight, gradient(grad, weight), *kept[kMoment]...);
    const Dice::Roll roll = dice_.roll(at.value);
    (round_if_stochastic(*kept[kMoment], roll.moments[kDraw<Rule, kMoment>]), ...);
    if constexpr (kPrecision == Precision::kMaster) *kept[kEma + 1] = weight;
    round_if_stochastic(weight, roll.param);
    param = weight;
    *kept[kEma] = times_plus(ema_weight_, nearest(weight), times(ema_decay_, *kept[kEma]));
  }

 private:
  RABBET_HOST_DEVICE static C nearest(C value) { return static_cast<C>(T(value)); }

  /// A parameter that is not its master's nearest value was written from outside, and wins.
  RABBET_HOST_DEVICE static C start(C param, C master) {
    return nearest(master) == param ? master : param;
  }

  [[nodiscard]] RABBET_HOST_DEVICE C gradient(C grad, C weight) const {
    return times_plus(l2_decay_, l2_decay_ != 0 ? weight : 0, times(grad, factor_));
  }

  RABBET_HOST_DEVICE static void round_if_stochastic([[maybe_unused]] C& value,
                                                     [[maybe_unused]] uint32_t random) {
    if constexpr (kPrecision == Precision::kStochastic) value = round_at_random<T>(value, random);
  }

  typename Rule::template Update<C> update_;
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

/// A float32 Step without the EMA and the rule's rare moments. The CPU stores an absent list into a
/// small buffer, and those stores leave room for fewer cache misses at once, which costs a quarter
/// of the bandwidth.
template <class Full, size_t... kRare>
struct UsualStep : Full {
  using Full::Full;

  RABBET_HOST_DEVICE void operator()(Position at, auto&... values) const {
    float absent[sizeof...(kRare) + 1] = {};
    Full::operator()(at, values..., absent[kRare]..., absent[sizeof...(kRare)]);
  }
};

/// Calls function.operator()<T, kPrecision, Master...>() for parameters of this dtype. Master is
/// the list of the masters, if there are any. Only 16-bit parameters have a choice of precision.
template <class Function>
void visit_precision(DType dtype, Precision precision, const Function& function) {
  visit_float(dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (precision == Precision::kMaster) {
        return function.template operator()<T, Precision::kMaster, Update<float>>();
      }
      if (precision == Precision::kStochastic) {
        return function.template operator()<T, Precision::kStochastic>();
      }
    }
    function.template operator()<T, Precision::kNative>();
  });
}

/// The type of the moments, and the list of the EMA, of parameters of type T.
template <class T, Precision kPrecision>
using MomentOf = std::conditional_t<kPrecision == Precision::kMaster, float, T>;
template <class T>
using EmaList = List<Compute<T>, true, true, true>;

/// Runs one rule's step on one batch.
template <class Runner, rules::Rule Rule>
struct StepRunner {
  const Rule& rule;
  const StepOptions& options;
  const StepScalars& scalars;
  const TypedBatch& batch;
  void* stream;

  void run() const {
    Runner::advance(EntryCounters{}, StepGate{scalars.found_inf, scalars.grad_norm}, batch.entries,
                    stream);
    if constexpr (!rules::StepsMatrices<Rule>) {
      visit_precision(
          batch.dtype, options.precision, [&]<class T, Precision kPrecision, class... Master>() {
            run_typed<T, kPrecision, Master...>(std::make_index_sequence<kMomentCount>());
          });
    }
  }

 private:
  static constexpr size_t kMomentCount = std::size(Rule::kMoments);

  template <class T, Precision kPrecision, class... Master, size_t... kMoment>
  void run_typed(std::index_sequence<kMoment...> /*moments*/) const {
    using Functor = Step<Rule, T, kPrecision, kMoment...>;
    using Stored = MomentOf<T, kPrecision>;
    if constexpr (std::is_same_v<Runner, CpuRunner> && std::is_same_v<T, float>) {
      if (!options.has_ema && ((kMoment < Rule::kUsualMoments || !rule.keeps(kMoment)) && ...)) {
        return run_usual<Functor>(std::make_index_sequence<Rule::kUsualMoments>(),
                                  std::make_index_sequence<kMomentCount - Rule::kUsualMoments>());
      }
    }
    Runner::template apply<Update<T>, Read<T>, MomentList<Rule, kMoment, Stored>..., EmaList<T>,
                           Master...>(Functor(rule, options, scalars), EntryCounters{},
                                      batch.entries, stream);
  }

  template <class Full, size_t... kUsual, size_t... kRare>
  void run_usual(std::index_sequence<kUsual...> /*usual*/,
                 std::index_sequence<kRare...> /*rare*/) const {
    Runner::template apply<Update<float>, Read<float>, MomentList<Rule, kUsual, float>...>(
        UsualStep<Full, kRare...>(rule, options, scalars), EntryCounters{}, batch.entries, stream);
  }
};

template <class Runner>
void step_lists_with(const AnyRule& any_rule, const StepOptions& options,
                     const StepScalars& scalars, const TypedBatch& batch, void* stream) {
  std::visit(
      [&]<class Rule>(const Rule& rule) {
        StepRunner<Runner, Rule>{rule, options, scalars, batch, stream}.run();
      },
      any_rule);
}

}  // namespace rabbet::detail::RABBET_TARGET
