// Optimizer steps over lists of tensors, on multi_tensor_apply. The rules of foreach.h hold.
//
// A step is one pass over memory, and leaves the gradients as they are. Parameters are float or
// complex; a complex number counts as two reals. Each step below starts from
//
//   g = (maximize ? -grad : grad) / grad_scale * min(1, max_grad_norm / (grad_norm + 1e-6))
//
// without the factors that Extras does not give. lr, lr_decay, eps, momentum and weight_decay are
// not negative.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <variant>

#include "rabbet/tensor.h"

namespace rabbet::optim {

/// What a step does with 16-bit parameters, which it always computes in float32.
enum class Precision : uint8_t {
  /// The state has the parameter's dtype. Both are rounded to nearest.
  kNative,
  /// The state is float32, and the step is taken on a float32 master, of which the parameter is the
  /// nearest value. An element of the parameter that is not was written by other code, and replaces
  /// the master's.
  kMaster,
  /// As kNative, but rounded up or down at random, without bias. The bits depend only on the seed,
  /// the step, the parameter's index and the element's place in the parameter's memory.
  kStochastic,
};

/// What every optimizer can do in the same pass. Each scalar is one float element on the device.
/// A step whose found_inf is not 0, or whose grad_norm is not finite, changes nothing at all.
struct Extras {
  std::optional<TensorView> grad_scale = {};
  std::optional<TensorView> found_inf = {};
  /// From grad_norm(). Several calls may share it, and processes may combine theirs first.
  std::optional<TensorView> grad_norm = {};
  double max_grad_norm = std::numeric_limits<double>::infinity();  ///< If finite, needs grad_norm.

  /// Empty, or ema = ema_decay * ema + (1 - ema_decay) * param after the step. float32 for a 16-bit
  /// parameter, otherwise of its dtype.
  TensorList emas = {};
  double ema_decay = 0;  ///< In [0, 1].

  Precision precision = Precision::kNative;
  TensorList masters = {};  ///< For kMaster: one for each parameter, ignored unless that is 16-bit.
  uint64_t seed = 0;
  /// Each parameter's index, in [0, 2^31), for kStochastic's random bits and for errors. If empty,
  /// the index is the parameter's place in the list.
  std::span<const int64_t> indices = {};
};

struct GradNormArgs {
  TensorList grads;
  TensorView out;  ///< () float32 or float64.
  std::optional<TensorView> grad_scale = {};
};

[[nodiscard]] size_t grad_norm_workspace(const GradNormArgs& args);

/// out = the 2-norm of all the gradients together, summed in float64, over grad_scale.
void grad_norm(const GradNormArgs& args, const Context& ctx);

struct AdamWArgs {
  TensorList params;
  TensorList grads;
  TensorList exp_avgs;
  TensorList exp_avg_sqs;
  TensorList steps;                 ///< One float32 element each, on the device. 0 at first.
  TensorList max_exp_avg_sqs = {};  ///< Empty, or the running maxima of AMSGrad.
  /// A number, or one float element on the device, which a replayed graph reads anew.
  std::variant<double, TensorView> lr = 1e-3;
  double beta1 = 0.9;  ///< In [0, 1), as is beta2.
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool maximize = false;
  Extras extras = {};
};

[[nodiscard]] size_t adamw_workspace(const AdamWArgs& args);

///   step += 1
///   exp_avg    = beta1 * exp_avg + (1 - beta1) * g
///   exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g
///   v          = exp_avg_sq, or with AMSGrad its running maximum
///   param      = param * (1 - lr * weight_decay)
///                - lr / (1 - beta1^step) * exp_avg / (sqrt(v / (1 - beta2^step)) + eps)
void adamw(const AdamWArgs& args, const Context& ctx);

/// As AdamWArgs, but with no weight decay by default.
struct AdamArgs {
  TensorList params;
  TensorList grads;
  TensorList exp_avgs;
  TensorList exp_avg_sqs;
  TensorList steps;
  TensorList max_exp_avg_sqs = {};
  std::variant<double, TensorView> lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool maximize = false;
  Extras extras = {};
};

[[nodiscard]] size_t adam_workspace(const AdamArgs& args);

/// As adamw, except that weight_decay * param is added to g, and does not scale the parameter.
void adam(const AdamArgs& args, const Context& ctx);

struct SgdArgs {
  TensorList params;
  TensorList grads;
  TensorList momentum_buffers = {};  ///< Needed unless momentum is 0. Zeros at first.
  /// As in AdamWArgs. Needed for kStochastic, and for momentum with dampening; otherwise optional.
  TensorList steps = {};
  std::variant<double, TensorView> lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;  ///< Needs momentum, and no dampening.
  bool maximize = false;
  Extras extras = {};
};

[[nodiscard]] size_t sgd_workspace(const SgdArgs& args);

///   step += 1
///   g += weight_decay * param
///   with momentum:  buffer = step == 1 ? g : momentum * buffer + (1 - dampening) * g
///                   g      = nesterov ? g + momentum * buffer : buffer
///   param -= lr * g
void sgd(const SgdArgs& args, const Context& ctx);

struct AdagradArgs {
  TensorList params;
  TensorList grads;
  TensorList
      sums;  ///< Of the squared gradients. Zeros at first, or any value that is not negative.
  TensorList steps;  ///< As in AdamWArgs.
  std::variant<double, TensorView> lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double eps = 1e-10;
  bool maximize = false;
  Extras extras = {};
};

[[nodiscard]] size_t adagrad_workspace(const AdagradArgs& args);

///   step += 1
///   g += weight_decay * param
///   sum += g * g
///   param -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(sum) + eps)
void adagrad(const AdagradArgs& args, const Context& ctx);

}  // namespace rabbet::optim
