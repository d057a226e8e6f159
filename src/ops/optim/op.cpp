#include "ops/foreach/op.h"

#include <algorithm>
#include <cmath>

#include "core/frame.h"
#include "ops/optim/step.h"

namespace rabbet::detail {
namespace {

using optim::Precision;

void check_options(const char* op, const StepOptions& options) {
  rules::check_not_negative(op, "lr", options.lr);
  rules::check_not_negative(op, "max_grad_norm", options.max_grad_norm);
  if (!(options.ema_decay >= 0 && options.ema_decay <= 1)) {
    throw ValueError(op, "ema_decay is ", options.ema_decay, "; expected 0 to 1.");
  }
  if (options.precision > Precision::kStochastic) {
    throw ValueError(op, "precision is ", static_cast<int>(options.precision),
                     "; expected a Precision.");
  }
}

/// Checks the options, and adds to `needed` the lists that they call for.
ListPlan make_plan(const char* op, const AnyRule& any_rule, const StepOptions& options,
                   size_t count, std::vector<GroupStep::StateList>& needed) {
  check_options(op, options);
  const bool has_master = options.precision == Precision::kMaster;
  ListRole roles[kMaxLists] = {{"params", true, true}, {"grads", true, false}};
  int list = 2;
  needed.reserve(kMaxLists);
  const auto add = [&](const char* name, const char* key, bool wide, bool is_needed) {
    if (is_needed) needed.push_back({name, key, list});
    roles[list++] = {name, true, true, wide ? Match::kWide : Match::kSame};
  };
  std::visit(
      [&]<class Rule>(const Rule& rule) {
        rule.check(op);
        for (size_t i = 0; i < std::size(Rule::kMoments); ++i) {
          add(Rule::kMoments[i].name, Rule::kMoments[i].key, has_master, rule.keeps(i));
        }
      },
      any_rule);
  add("emas", "ema", true, options.has_ema);
  add("masters", "master", true, has_master);
  if (has_master) needed.back().for_16_bits_only = true;
  return {op, std::span(roles, needed.empty() ? 2 : needed.back().list + 1), kAnyFloats, count};
}

Strided on_device(const std::optional<TensorView>& scalar) {
  return scalar ? Strided{scalar->data, scalar->dtype, 0} : Strided{};
}

}  // namespace

GroupStep::GroupStep(const char* op, const AnyRule& rule, const StepOptions& options, size_t count)
    : rule_(rule), options_(options), plan_(make_plan(op, rule, options, count, state_lists_)) {}

bool GroupStep::needs_counters() const {
  // The random bits depend on the step.
  return options_.precision == Precision::kStochastic ||
         std::visit([](const auto& rule) { return rule.counts_steps(); }, rule_);
}

StepScalars GroupStep::Scalars::for_kernels() const {
  return {on_device(lr), on_device(grad_scale), on_device(found_inf), on_device(grad_norm)};
}

void GroupStep::run(const Scalars& scalars, const Context& ctx) {
  const StepScalars read = scalars.for_kernels();
  plan_.view_complex_as_real();
  plan_.run(ctx, [&](const TypedBatch& batch, const Queue& queue) {
    RABBET_KERNEL(queue.caps, step_lists)(rule_, options_, read, batch, queue);
  });
}

}  // namespace rabbet::detail

namespace rabbet::optim {
namespace {

using namespace detail;

/// `moments` has a list for each of the rule's kMoments, in their order.
template <class Args>
size_t size_or_run(const char* op, const Args& args, const AnyRule& rule,
                   std::span<const TensorList> moments, const Context* ctx) {
  const Extras& extras = args.extras;
  GroupStep::Scalars scalars{{}, extras.grad_scale, extras.found_inf, extras.grad_norm};
  StepOptions options{.maximize = args.maximize,
                      .max_grad_norm = extras.max_grad_norm,
                      .has_ema = !extras.emas.empty(),
                      .ema_decay = extras.ema_decay,
                      .precision = extras.precision,
                      .seed = extras.seed};
  if (const auto* lr = std::get_if<TensorView>(&args.lr)) scalars.lr = *lr;
  if (const auto* lr = std::get_if<double>(&args.lr)) options.lr = *lr;
  GroupStep step(op, rule, options, args.params.size());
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
      if (kept.is_kept_for(param.dtype)) row.views[kept.list] = &state[kept.list][i];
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
  const rules::Adam rule{.beta1 = args.beta1,
                         .beta2 = args.beta2,
                         .eps = args.eps,
                         .weight_decay = args.weight_decay,
                         .amsgrad = !args.max_exp_avg_sqs.empty(),
                         .decoupled = kDecoupled};
  const TensorList moments[] = {args.exp_avgs, args.exp_avg_sqs, args.max_exp_avg_sqs};
  return size_or_run(kDecoupled ? "rabbet.optim.AdamW" : "rabbet.optim.Adam", args, rule, moments,
                     ctx);
}

size_t run_sgd(const SgdArgs& args, const Context* ctx) {
  const rules::Sgd rule{.momentum = args.momentum,
                        .dampening = args.dampening,
                        .weight_decay = args.weight_decay,
                        .nesterov = args.nesterov};
  return size_or_run("rabbet.optim.SGD", args, rule, {&args.momentum_buffers, 1}, ctx);
}

size_t run_adagrad(const AdagradArgs& args, const Context* ctx) {
  const rules::Adagrad rule{
      .lr_decay = args.lr_decay, .weight_decay = args.weight_decay, .eps = args.eps};
  return size_or_run("rabbet.optim.Adagrad", args, rule, {&args.sums, 1}, ctx);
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
RABBET_DEFINE_PAIR(adagrad, adagrad_workspace, AdagradArgs, run_adagrad)

}  // namespace rabbet::optim
