#pragma once

#include <limits>
#include <variant>

#include "core/backend.h"
#include "core/layout.h"
#include "core/multi_tensor.h"
#include "ops/optim/adagrad.h"
#include "ops/optim/adam.h"
#include "ops/optim/muon.h"
#include "ops/optim/sgd.h"
#include "rabbet/optim.h"

namespace rabbet::detail {

/// Every rule. Listing one here gives it its kernels and its binding.
using AnyRule = std::variant<rules::Adam, rules::Sgd, rules::Adagrad, rules::Muon>;

/// The options of a group that do not depend on its rule.
struct StepOptions {
  double lr = 0;  ///< Ignored if StepScalars has one.
  bool maximize = false;
  double max_grad_norm = std::numeric_limits<double>::infinity();
  bool has_ema = false;
  double ema_decay = 0;
  optim::Precision precision = optim::Precision::kNative;
  uint64_t seed = 0;
};

/// The numbers that a step reads on the device. One that is not given has null data.
struct StepScalars {
  Strided lr;
  Strided grad_scale;
  Strided found_inf;
  Strided grad_norm;
};

/// An entry holds the parameter, the gradient, the rule's moments, the EMA and the master, in that
/// order, with null for what the options leave out.
RABBET_DECLARE_KERNELS(void step_lists(const AnyRule& rule, const StepOptions& options,
                                       const StepScalars& scalars, const TypedBatch& batch,
                                       const Queue& queue);)

}  // namespace rabbet::detail
