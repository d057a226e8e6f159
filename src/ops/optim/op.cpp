#include "ops/foreach/op.h"

#include <algorithm>
#include <cmath>

#include "core/frame.h"
#include "ops/optim/step.h"

namespace rabbet::detail {
namespace {

using optim::Precision;

void check_not_negative(const char* op, const char* name, double value) {
  if (!(value >= 0)) throw ValueError(op, name, " is ", value, "; expected 0 or more.");
}

void check_beta(const char* op, const char* name, double value) {
  if (!(value >= 0 && value < 1)) {
    throw ValueError(op, name, " is ", value, "; expected at least 0 and below 1.");
  }
}

StepProblem checked(const char* op, const StepProblem& problem) {
  check_not_negative(op, "lr", problem.lr);
  check_not_negative(op, "weight_decay", problem.weight_decay);
  check_beta(op, "betas[0]", problem.beta1);
  check_beta(op, "betas[1]", problem.beta2);
  check_not_negative(op, "eps", problem.eps);
  check_not_negative(op, "momentum", problem.momentum);
  check_not_negative(op, "max_grad_norm", problem.max_grad_norm);
  if (problem.nesterov && (problem.momentum == 0 || problem.dampening != 0)) {
    throw ValueError(op, "nesterov is set, with momentum ", problem.momentum, " and dampening ",
                     problem.dampening, "; expected momentum above 0 and no dampening.");
  }
  if (!(problem.ema_decay >= 0 && problem.ema_decay <= 1)) {
    throw ValueError(op, "ema_decay is ", problem.ema_decay, "; expected 0 to 1.");
  }
  if (problem.precision > Precision::kStochastic) {
    throw ValueError(op, "precision is ", static_cast<int>(problem.precision),
                     "; expected a Precision.");
  }
  return problem;
}

ListPlan make_plan(const char* op, const StepProblem& problem, size_t count,
                   std::vector<GroupStep::StateList>& needed) {
  const bool has_master = problem.precision == Precision::kMaster;
  ListRole roles[kMaxLists] = {{"params", true, true}, {"grads", true, false}};
  int list = 2;
  const auto add = [&](const char* name, const char* key, bool wide, bool is_needed) {
    if (is_needed) needed.push_back({name, key, list});
    roles[list++] = {name, true, true, wide ? Match::kWide : Match::kSame};
  };
  if (problem.rule == Rule::kAdam) {
    add("exp_avgs", "exp_avg", has_master, true);
    add("exp_avg_sqs", "exp_avg_sq", has_master, true);
    add("max_exp_avg_sqs", "max_exp_avg_sq", has_master, problem.amsgrad);
  } else {
    add("momentum_buffers", "momentum_buffer", has_master, problem.momentum != 0);
  }
  add("emas", "ema", true, problem.has_ema);
  add("masters", "master", true, has_master);
  if (has_master) needed.back().for_16_bits_only = true;
  return {op, std::span(roles, needed.empty() ? 2 : needed.back().list + 1), kAnyFloats, count};
}

Strided on_device(const std::optional<TensorView>& scalar) {
  return scalar ? Strided{scalar->data, scalar->dtype, 0} : Strided{};
}

}  // namespace

GroupStep::GroupStep(const char* op, const StepProblem& problem, size_t count)
    : problem_(checked(op, problem)), plan_(make_plan(op, problem, count, state_lists_)) {}

bool GroupStep::needs_counters() const {
  return problem_.rule == Rule::kAdam || problem_.precision == Precision::kStochastic ||
         (problem_.momentum != 0 && problem_.dampening != 0);
}

void GroupStep::run(const Scalars& scalars, const Context& ctx) {
  const StepScalars read{on_device(scalars.lr), on_device(scalars.grad_scale),
                         on_device(scalars.found_inf), on_device(scalars.grad_norm)};
  plan_.view_complex_as_real();
  plan_.run(ctx, [&](const TypedBatch& batch, const Queue& queue) {
    RABBET_KERNEL(queue.caps, step_lists)(problem_, read, batch, queue);
  });
}

}  // namespace rabbet::detail

namespace rabbet::optim {
namespace {

using namespace detail;

/// `moments` has the rule's lists, in the order of a Row.
template <class Args>
size_t size_or_run(const char* op, const Args& args, StepProblem problem,
                   std::span<const TensorList> moments, const Context* ctx) {
  const Extras& extras = args.extras;
  GroupStep::Scalars scalars{{}, extras.grad_scale, extras.found_inf, extras.grad_norm};
  if (const auto* lr = std::get_if<TensorView>(&args.lr)) scalars.lr = *lr;
  if (const auto* lr = std::get_if<double>(&args.lr)) problem.lr = *lr;
  problem.weight_decay = args.weight_decay;
  problem.maximize = args.maximize;
  problem.max_grad_norm = extras.max_grad_norm;
  problem.has_ema = !extras.emas.empty();
  problem.ema_decay = extras.ema_decay;
  problem.precision = extras.precision;
  problem.seed = extras.seed;
  GroupStep step(op, problem, args.params.size());
  if (std::isfinite(extras.max_grad_norm) && !extras.grad_norm) {
    throw ValueError(op, "max_grad_norm is ", extras.max_grad_norm,
                     ", but there is no grad_norm; expected the result of grad_norm().");
  }

  ListPlan& plan = step.plan();
  TensorList state[kMaxLists];
  TensorList* rest = std::ranges::copy(moments, state + 2).out;
  rest[0] = extras.emas;
  rest[1] = extras.masters;
  plan.check_length("grads", args.grads.size());
  for (const auto& kept : step.state_lists()) plan.check_length(kept.name, state[kept.list].size());
  const bool counts = step.needs_counters() || !args.steps.empty();
  if (counts) plan.check_length("steps", args.steps.size());
  if (!extras.indices.empty()) plan.check_length("indices", extras.indices.size());
  for (int64_t i = 0; i < std::ssize(args.params); ++i) {
    const TensorView& param = args.params[i];
    Row row{{&param, &args.grads[i]}, counts ? &args.steps[i] : nullptr};
    for (const auto& kept : step.state_lists()) {
      if (!kept.for_16_bits_only || is_16_bit(param.dtype))
        row.views[kept.list] = &state[kept.list][i];
    }
    const int64_t index = extras.indices.empty() ? i : extras.indices[i];
    Checker(op, "params", param).range("a value of indices", index, 0, INT32_MAX);
    plan.add(index, row);
  }
  if (scalars.lr) plan.check_shared_scalar("lr", *scalars.lr);
  if (scalars.grad_scale) plan.check_shared_scalar("grad_scale", *scalars.grad_scale);
  if (scalars.found_inf) plan.check_shared_scalar("found_inf", *scalars.found_inf);
  if (scalars.grad_norm) plan.check_shared_scalar("grad_norm", *scalars.grad_norm);
  if (ctx != nullptr) {
    plan.check_context(*ctx);
    step.run(scalars, *ctx);
  }
  return plan.workspace_bytes();
}

template <class Args>
size_t run_adam(const Args& args, const Context* ctx) {
  constexpr bool kDecoupled = std::is_same_v<Args, AdamWArgs>;
  const StepProblem problem{.rule = Rule::kAdam,
                            .beta1 = args.beta1,
                            .beta2 = args.beta2,
                            .eps = args.eps,
                            .amsgrad = !args.max_exp_avg_sqs.empty(),
                            .decoupled = kDecoupled};
  const TensorList moments[] = {args.exp_avgs, args.exp_avg_sqs, args.max_exp_avg_sqs};
  return size_or_run(kDecoupled ? "rabbet.optim.AdamW" : "rabbet.optim.Adam", args, problem,
                     moments, ctx);
}

size_t run_sgd(const SgdArgs& args, const Context* ctx) {
  const StepProblem problem{.rule = Rule::kSgd,
                            .momentum = args.momentum,
                            .dampening = args.dampening,
                            .nesterov = args.nesterov};
  return size_or_run("rabbet.optim.SGD", args, problem, {&args.momentum_buffers, 1}, ctx);
}

size_t run_grad_norm(const GradNormArgs& args, const Context* ctx) {
  ListPlan plan = norm_plan("rabbet.optim.grad_norm", "grads", args.grads.size());
  plan.add_lists({&args.grads, 1});
  const PlannedNorm norm{&plan, args.out, 2, true, args.grad_scale};
  if (ctx != nullptr) planned_norm(norm, *ctx);
  return planned_norm_workspace(norm);
}

}  // namespace

RABBET_DEFINE_PAIR(grad_norm, grad_norm_workspace, GradNormArgs, run_grad_norm)
RABBET_DEFINE_PAIR(adamw, adamw_workspace, AdamWArgs, run_adam)
RABBET_DEFINE_PAIR(adam, adam_workspace, AdamArgs, run_adam)
RABBET_DEFINE_PAIR(sgd, sgd_workspace, SgdArgs, run_sgd)

}  // namespace rabbet::optim
