#pragma once

#include "ops/optim/rule.h"

namespace rabbet::detail::rules {

/// Muon's options and state. Its step is not elementwise, so it is taken in the passes of
/// matrices/passes.h, and Update is only the last of those.
struct Muon {
  static constexpr const char* kName = "muon";
  static constexpr Moment kMoments[] = {{.key = "momentum_buffer", .name = "momentum_buffers"}};
  static constexpr size_t kUsualMoments = 1;
  static constexpr bool kStepsMatrices = true;

  double momentum;
  double weight_decay;
  double eps;  ///< The least norm by which a direction is divided.
  bool nesterov;

  static Muon read(const auto& group) {
    return {group.real("momentum"), group.real("weight_decay"), group.real("eps"),
            group.flag("nesterov")};
  }

  void check(const char* op) const {
    check_not_negative(op, "momentum", momentum);
    check_not_negative(op, "weight_decay", weight_decay);
    check_not_negative(op, "eps", eps);
  }

  [[nodiscard]] RABBET_ALWAYS_INLINE static bool keeps(size_t /*moment*/) { return true; }
  [[nodiscard]] static bool counts_steps() { return false; }
  [[nodiscard]] RABBET_ALWAYS_INLINE static double l2_decay() { return 0; }

  template <class C>
  class Update {
   public:
    RABBET_ALWAYS_INLINE explicit Update(const Muon& rule)
        : weight_decay_(static_cast<C>(rule.weight_decay)) {}

    RABBET_HOST_DEVICE void begin(C lr, float /*step*/) {
      lr_ = lr;
      kept_ = times_plus(-lr, weight_decay_, C{1});
    }

    /// The orthogonalised direction takes the gradient's place.
    RABBET_HOST_DEVICE void operator()(C& param, C direction) const {
      param = times_plus(-lr_, direction, times(param, kept_));
    }

   private:
    C weight_decay_;
    C lr_ = 0;
    C kept_ = 0;
  };
};

}  // namespace rabbet::detail::rules
