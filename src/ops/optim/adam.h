#pragma once

#include <cmath>

#include "ops/optim/rule.h"

namespace rabbet::detail::rules {

/// Adam and AdamW. The formulas are in rabbet/optim.h.
struct Adam {
  static constexpr const char* kName = "adam";
  // The last two share a draw, so that the maximum is still the larger once both are rounded.
  static constexpr Moment kMoments[] = {
      {.key = "exp_avg", .name = "exp_avgs"},
      {.key = "exp_avg_sq", .name = "exp_avg_sqs", .draw = 1},
      {.key = "max_exp_avg_sq", .name = "max_exp_avg_sqs", .optional = true, .draw = 1}};
  static constexpr size_t kUsualMoments = 2;

  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool amsgrad;
  bool decoupled;  ///< The decay scales the parameter, as in AdamW, and leaves the gradient alone.

  static Adam read(const auto& group) {
    return {group.real("betas", 0), group.real("betas", 1),
            group.real("eps"),      group.real("weight_decay"),
            group.flag("amsgrad"),  group.flag("decoupled_weight_decay")};
  }

  void check(const char* op) const {
    check_not_negative(op, "weight_decay", weight_decay);
    check_beta(op, "betas[0]", beta1);
    check_beta(op, "betas[1]", beta2);
    check_not_negative(op, "eps", eps);
  }

  [[nodiscard]] RABBET_ALWAYS_INLINE bool keeps(size_t moment) const {
    return moment < kUsualMoments || amsgrad;
  }
  [[nodiscard]] static bool counts_steps() { return true; }
  [[nodiscard]] RABBET_ALWAYS_INLINE double l2_decay() const {
    return decoupled ? 0 : weight_decay;
  }

  template <class C>
  class Update {
   public:
    RABBET_ALWAYS_INLINE explicit Update(const Adam& rule)
        : log_beta1_(static_cast<C>(std::log(rule.beta1))),
          log_beta2_(static_cast<C>(std::log(rule.beta2))),
          from_start_(rule.beta1 > 0.5),
          weight1_(static_cast<C>(from_start_ ? 1 - rule.beta1 : -rule.beta1)),
          weight2_(static_cast<C>(1 - rule.beta2)),
          beta2_(static_cast<C>(rule.beta2)),
          eps_(static_cast<C>(rule.eps)),
          decoupled_decay_(static_cast<C>(rule.decoupled ? rule.weight_decay : 0)),
          amsgrad_(rule.amsgrad) {}

    RABBET_HOST_DEVICE void begin(C lr, float step) {
      kept_ = times_plus(-lr, decoupled_decay_, C{1});
      step_size_ = lr / one_less_exp(step * log_beta1_);
      correction2_ = 1 / square_root(one_less_exp(step * log_beta2_));
    }

    RABBET_HOST_DEVICE void operator()(C& param, C grad, C& exp_avg, C& exp_avg_sq, C& most) const {
      // The average is interpolated from its nearer end, so that beta1 = 0 is exact.
      exp_avg = times_plus(weight1_, grad - exp_avg, from_start_ != 0 ? exp_avg : grad);
      exp_avg_sq = times_plus(times(weight2_, grad), grad, times(beta2_, exp_avg_sq));
      const C running = larger_or_nan(most, exp_avg_sq);
      most = amsgrad_ != 0 ? running : exp_avg_sq;
      param = times_plus(-step_size_, over_root(exp_avg, most, correction2_, eps_),
                         times(param, kept_));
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

 private:
  static void check_beta(const char* op, const char* name, double value) {
    if (!(value >= 0 && value < 1)) {
      throw ValueError(op, name, " is ", value, "; expected at least 0 and below 1.");
    }
  }
};

}  // namespace rabbet::detail::rules
