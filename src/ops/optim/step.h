// One step of a group of parameters, on a ListPlan. The public functions fill the plan from views;
// the binding streams an optimizer's tensors into it.
#pragma once

#include <optional>

#include "ops/optim/kernels.h"

namespace rabbet::detail {

class GroupStep {
 public:
  /// One kind of tensor that is kept for each parameter: a moment, the EMA or the master.
  struct StateList {
    const char* name;  ///< In errors.
    const char* key;   ///< In a PyTorch optimizer's state.
    int list;          ///< Its place in a Row.
    bool for_16_bits_only = false;

    [[nodiscard]] bool is_kept_for(DType param) const {
      return !for_16_bits_only || is_16_bit(param);
    }
  };

  struct Scalars {
    std::optional<TensorView> lr;
    std::optional<TensorView> grad_scale;
    std::optional<TensorView> found_inf;
    std::optional<TensorView> grad_norm;

    [[nodiscard]] StepScalars for_kernels() const;
  };

  /// Checks the options. At most `count` rows may then be added to plan().
  GroupStep(const char* op, const AnyRule& rule, const StepOptions& options, size_t count);

  /// What these options need in each row, after the parameter and its gradient.
  [[nodiscard]] std::span<const StateList> state_lists() const { return state_lists_; }
  [[nodiscard]] bool needs_counters() const;

  [[nodiscard]] ListPlan& plan() { return plan_; }

  /// Steps the parameters on ctx.device, where the scalars must be too.
  void run(const Scalars& scalars, const Context& ctx);

 private:
  AnyRule rule_;
  StepOptions options_;
  std::vector<StateList> state_lists_;
  ListPlan plan_;
};

}  // namespace rabbet::detail
