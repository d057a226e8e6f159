#pragma once

#include "ops/optim/rule.h"

namespace rabbet::detail::rules {

/// The formulas are in rabbet/optim.h.
struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr Moment kMoments[] = {{.key = "sum", .name = "sums"}};
  static constexpr size_t kUsualMoments = 1;

  double lr_decay;
  double weight_decay;
  double eps;

  static Adagrad read(const auto& group) {
    return {group.real("lr_decay"), group.real("weight_decay"), group.real("eps")};
  }

  void check(const char* op) const {
    check_not_negative(op, "lr_decay", lr_decay);
    check_not_negative(op, "weight_decay", weight_decay);
    check_not_negative(op, "eps", eps);
  }

  [[nodiscard]] RABBET_ALWAYS_INLINE static bool keeps(size_t /*moment*/) { return true; }
  [[nodiscard]] static bool counts_steps() { return true; }
  [[nodiscard]] RABBET_ALWAYS_INLINE double l2_decay() const { return weight_decay; }

  template <class C>
  class Update {
   public:
    RABBET_ALWAYS_INLINE explicit Update(const Adagrad& rule)
        : lr_decay_(static_cast<C>(rule.lr_decay)), eps_(static_cast<C>(rule.eps)) {}

    RABBET_HOST_DEVICE void begin(C lr, float step) {
      step_size_ = lr / times_plus(static_cast<C>(step) - 1, lr_decay_, C{1});
    }

    RABBET_HOST_DEVICE void operator()(C& param, C grad, C& sum) const {
      sum = times_plus(grad, grad, sum);
      param = times_plus(-step_size_, over_root(grad, sum, C{1}, eps_), param);
    }

   private:
    C lr_decay_;
    C eps_;
    C step_size_ = 0;
  };
};

}  // namespace rabbet::detail::rules
