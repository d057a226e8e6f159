// One step of a group of parameters, on a ListPlan. The public functions fill it from views; the
// binding streams an optimizer's tensors into it.
#pragma once

#include <optional>

#include "ops/optim/kernels.h"

namespace rabbet::detail {

class GroupStep {
 public:
  /// A list that is kept for each parameter.
  struct StateList {
    const char* name;
    const char* key;  ///< In a PyTorch optimizer's state.
    int list;         ///< Its place in a Row.
    bool for_16_bits_only = false;
  };

  struct Scalars {
    std::optional<TensorView> lr;
    std::optional<TensorView> grad_scale;
    std::optional<TensorView> found_inf;
    std::optional<TensorView> grad_norm;
  };

  /// Checks the options. At most `count` rows follow.
  GroupStep(const char* op, const StepProblem& problem, size_t count);

  /// What these options need in each row, after the parameter and its gradient.
  [[nodiscard]] std::span<const StateList> state_lists() const { return state_lists_; }
  [[nodiscard]] bool needs_counters() const;

  [[nodiscard]] ListPlan& plan() { return plan_; }

  /// Steps the parameters on ctx.device, where the scalars must be too.
  void run(const Scalars& scalars, const Context& ctx);

 private:
  StepProblem problem_;
  std::vector<StateList> state_lists_;
  ListPlan plan_;
};

}  // namespace rabbet::detail
