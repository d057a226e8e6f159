#pragma once

#include "ops/optim/rule.h"

namespace rabbet::detail::rules {

/// The formulas are in rabbet/optim.h.
struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr Moment kMoments[] = {
      {.key = "momentum_buffer", .name = "momentum_buffers", .optional = true}};
  static constexpr size_t kUsualMoments = 1;

  double momentum;
  double dampening;
  double weight_decay;
  bool nesterov;

  static Sgd read(const auto& group) {
    return {group.real("momentum"), group.real("dampening"), group.real("weight_decay"),
            group.flag("nesterov")};
  }

  void check(const char* op) const {
    check_not_negative(op, "weight_decay", weight_decay);
    check_not_negative(op, "momentum", momentum);
    if (nesterov && (momentum == 0 || dampening != 0)) {
      throw ValueError(op, "nesterov is set, with momentum ", momentum, " and dampening ",
                       dampening, "; expected momentum above 0 and no dampening.");
    }
  }

  [[nodiscard]] RABBET_ALWAYS_INLINE bool keeps(size_t /*moment*/) const { return momentum != 0; }
  /// A buffer's first step is not dampened. Only the device knows whether a step was skipped, so a
  /// counter there says which is the first.
  [[nodiscard]] bool counts_steps() const { return momentum != 0 && dampening != 0; }
  [[nodiscard]] RABBET_ALWAYS_INLINE double l2_decay() const { return weight_decay; }

  template <class C>
  class Update {
   public:
    RABBET_ALWAYS_INLINE explicit Update(const Sgd& rule)
        : momentum_(static_cast<C>(rule.momentum)),
          weight_(static_cast<C>(rule.momentum == 0 ? 1 : 1 - rule.dampening)),
          nesterov_(rule.nesterov) {}

    RABBET_HOST_DEVICE void begin(C lr, float step) {
      lr_ = lr;
      kept_ = step == 1 ? 0 : momentum_;
      if (step == 1) weight_ = 1;
    }

    RABBET_HOST_DEVICE void operator()(C& param, C grad, C& buffer) const {
      // An absent buffer may hold a NaN, which a product with 0 would keep.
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
};

}  // namespace rabbet::detail::rules
