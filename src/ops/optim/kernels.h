#pragma once

#include <limits>

#include "core/backend.h"
#include "core/layout.h"
#include "core/multi_tensor.h"
#include "rabbet/optim.h"

namespace rabbet::detail {

enum class Rule : uint8_t { kAdam, kSgd };

/// What a step reads on the device. Each may have null data.
struct StepScalars {
  Strided lr;
  Strided grad_scale;
  Strided found_inf;
  Strided grad_norm;
};

/// The options of one group of parameters.
struct StepProblem {
  Rule rule;
  double lr = 0;  ///< Unless scalars has one.
  double weight_decay = 0;
  bool maximize = false;

  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  bool amsgrad = false;
  bool decoupled = false;

  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;

  double max_grad_norm = std::numeric_limits<double>::infinity();
  bool has_ema = false;
  double ema_decay = 0;
  optim::Precision precision = optim::Precision::kNative;
  uint64_t seed = 0;
};

/// An entry holds the parameter, the gradient, the rule's state, the EMA and the master, in that
/// order, with null for what the options leave out.
RABBET_DECLARE_KERNELS(void step_lists(const StepProblem& problem, const StepScalars& scalars,
                                       const TypedBatch& batch, const Queue& queue);)

}  // namespace rabbet::detail
