// Walks a torch.optim.Optimizer's groups and state here, since with many small tensors that walk
// is most of a step. Every address is read anew each time: PyTorch gives no notice when a storage
// is replaced, and looking costs no more than checking a cache would.
#include <algorithm>
#include <deque>
#include <sstream>

#include "ops/foreach/op.h"
#include "ops/optim/step.h"
#include "python/call.h"

namespace rabbet::python {
namespace {

using namespace detail;

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

/// Invalid when there is no such dict, or it has nothing or None for the key.
nb::object lookup(Any dict, Any key) {
  if (!dict.is_valid() || !PyDict_Check(dict.ptr())) return {};
  PyObject* item = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (item == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return item == Py_None ? nb::object() : nb::borrow(item);
}

/// A tensor's hash is a Python function, but the state was made in the order of the parameters, so
/// the entry after the last one found is nearly always the one.
class StateCursor {
 public:
  explicit StateCursor(Any state) : state_(state) {}

  /// Invalid unless the next entry is this parameter's.
  nb::object next_if(Any param) {
    Py_ssize_t next = position_;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    if (PyDict_Next(state_.ptr(), &next, &key, &value) == 0 || key != param.ptr()) return {};
    position_ = next;
    return nb::borrow(value);
  }

 private:
  Any state_;
  Py_ssize_t position_ = 0;
};

StepProblem read_extras(const Call& call, Any optimizer, Rule rule) {
  constexpr const char* kPrecisions[] = {"native", "master", "stochastic"};
  StepProblem problem{rule};
  const auto ema_decay = call.optional_real("ema_decay", optimizer.attr("ema_decay"));
  problem.has_ema = ema_decay.has_value();
  problem.ema_decay = ema_decay.value_or(0);
  problem.seed = PyLong_AsUnsignedLongLongMask(optimizer.attr("seed").ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  const nb::str precision(nb::getattr(optimizer, "precision"));
  const auto* found = std::ranges::find(kPrecisions, std::string_view(precision.c_str()));
  if (found == std::end(kPrecisions)) {
    throw ValueError(call.op(), "precision is '", precision.c_str(),
                     "'; expected 'native', 'master' or 'stochastic'.");
  }
  problem.precision = static_cast<optim::Precision>(found - kPrecisions);
  return problem;
}

/// One step of every group. All are checked before any is stepped.
class Stepper {
 public:
  Stepper(const char* op, Any optimizer, Rule rule)
      : call_(op),
        optimizer_(optimizer),
        state_(optimizer.attr("state")),
        cursor_(state_),
        extras_(read_extras(call_, optimizer, rule)) {
    const auto most = call_.optional_real("max_grad_norm", optimizer.attr("max_grad_norm"));
    clips_ = most.has_value();
    extras_.max_grad_norm = most.value_or(extras_.max_grad_norm);
  }

  /// Returns the norm of the gradients, or None if they are not clipped.
  nb::object run() {
    const nb::tuple groups = call_.hold_list("param_groups", optimizer_.attr("param_groups"));
    std::vector<nb::tuple> params;
    for (const Any group : groups) {
      params.push_back(call_.hold_list("params", group["params"]));
      total_count_ += params.back().size();
    }
    int64_t first_index = 0;
    for (size_t i = 0; i < params.size(); ++i) {
      read_group(groups[i], params[i], first_index);
      first_index += std::ssize(params[i]);
    }

    // GradScaler sets these two for the length of a step.
    const nb::object grad_scale = nb::getattr(optimizer_, "grad_scale", nb::none());
    const nb::object found_inf = nb::getattr(optimizer_, "found_inf", nb::none());
    nb::object norm = clips_ ? measure(grad_scale) : nb::none();

    struct Launch {
      GroupStep& step;
      Device device;
      GroupStep::Scalars scalars;
    };
    std::vector<Launch> launches;
    for (Group& group : groups_) {
      for (const Device device : group.step.plan().devices()) {
        launches.push_back(
            {group.step,
             device,
             {beside("lr", group.device_lr, device), beside("grad_scale", grad_scale, device),
              beside("found_inf", found_inf, device), beside("grad_norm", norm, device)}});
      }
    }
    for (const Launch& launch : launches) {
      call_.launch(launch.device, launch.step.plan().workspace_bytes(),
                   [&](const Context& ctx) { launch.step.run(launch.scalars, ctx); });
    }
    call_.finish();
    return norm;
  }

 private:
  /// The parameter, its gradient, its state lists and its counter.
  static constexpr size_t kMostTensors = kMaxLists + 1;
  /// Parameters whose tensors are found together, so that their cache misses overlap.
  static constexpr int64_t kBlock = 16;

  struct Group {
    GroupStep step;
    nb::object device_lr;
  };

  /// The gradients on one device that are spread over the ranks in one way.
  struct NormPart {
    ListPlan plan;
    int64_t spread;  ///< As rabbet._shards numbers them; 0 for replicated.
  };

  /// What this process has of a parameter and its gradient.
  struct Local {
    Any param;
    Any grad;
    int64_t spread = 0;
    uint32_t first_position = 0;
  };

  /// What a group's options need from each parameter's state: its lists, then maybe its counter.
  struct Keys {
    std::span<const GroupStep::StateList> lists;
    std::vector<nb::object> names = {};

    [[nodiscard]] bool is_needed(size_t i, DType dtype) const {
      return i == lists.size() || !lists[i].for_16_bits_only || is_16_bit(dtype);
    }
  };

  void read_group(Any group, const nb::tuple& params, int64_t first_index) {
    StepProblem problem = extras_;
    const nb::object lr = group["lr"];
    const auto lr_value = call_.scalar("lr", lr);
    const auto* host_lr = std::get_if<double>(&lr_value);
    if (host_lr != nullptr) problem.lr = *host_lr;
    problem.weight_decay = call_.real("weight_decay", group["weight_decay"]);
    problem.maximize = is_truthy(group["maximize"]);
    if (problem.rule == Rule::kAdam) {
      problem.beta1 = call_.real({"betas", 0}, group["betas"][0]);
      problem.beta2 = call_.real({"betas", 1}, group["betas"][1]);
      problem.eps = call_.real("eps", group["eps"]);
      problem.amsgrad = is_truthy(group["amsgrad"]);
      problem.decoupled = is_truthy(group["decoupled_weight_decay"]);
    } else {
      problem.momentum = call_.real("momentum", group["momentum"]);
      problem.dampening = call_.real("dampening", group["dampening"]);
      problem.nesterov = is_truthy(group["nesterov"]);
    }
    groups_.push_back({{call_.op(), problem, params.size()}, host_lr != nullptr ? nb::none() : lr});
    GroupStep& step = groups_.back().step;

    Keys keys{step.state_lists()};
    for (const auto& list : keys.lists) keys.names.push_back(interned(list.key));
    if (step.needs_counters()) keys.names.push_back(interned("step"));
    if (first_index == 0) call_.expect_to_hold(total_count_ * (keys.names.size() + 1) + 16);
    const std::span items(PySequence_Fast_ITEMS(params.ptr()), params.size());
    for (int64_t first = 0; first < std::ssize(items); first += kBlock) {
      read_block(group, step.plan(), keys, first_index + first,
                 items.subspan(first, smaller<int64_t>(std::ssize(items) - first, kBlock)));
    }
    step.plan().check_memory();
  }

  /// Borrowed from the call, which holds it; null for none.
  PyObject* held(nb::object object) {
    PyObject* borrowed = object.ptr();
    if (borrowed != nullptr) call_.hold(std::move(object));
    return borrowed;
  }

  void read_block(Any group, ListPlan& plan, const Keys& keys, int64_t first_index,
                  std::span<PyObject*> params) {
    const size_t width = 2 + keys.names.size();
    prefetch_grads(params);
    nb::object own[kBlock];
    for (size_t i = 0; i < params.size(); ++i) own[i] = cursor_.next_if(params[i]);
    PyObject* tensors[kBlock * kMostTensors];
    int64_t indices[kBlock];
    size_t rows = 0;
    for (size_t i = 0; i < params.size(); ++i) {
      nb::object grad = nb::getattr(params[i], grad_name_);
      if (grad.is_none()) continue;
      if (!own[i].is_valid() && !keys.names.empty()) own[i] = lookup(state_, params[i]);
      PyObject** row = tensors + rows * width;
      row[0] = params[i];
      row[1] = held(std::move(grad));
      for (size_t k = 0; k < keys.names.size(); ++k)
        row[2 + k] = held(lookup(own[i], keys.names[k]));
      indices[rows++] = first_index + static_cast<int64_t>(i);
    }
    view_plain_tensors(std::span(tensors, rows * width), refs_);
    for (size_t row = 0; row < rows; ++row) {
      if (!add_if_regular(plan, keys, indices[row], tensors[row * width], refs_ + row * width)) {
        add_any(group, plan, keys, indices[row], tensors + row * width);
      }
    }
  }

  bool add_if_regular(ListPlan& plan, const Keys& keys, int64_t index, Any param,
                      const TensorRef* refs) {
    RefRow row{{&refs[0], &refs[1]}};
    for (size_t k = 0; k < keys.lists.size(); ++k) {
      if (keys.is_needed(k, refs[0].dtype)) row.refs[keys.lists[k].list] = &refs[2 + k];
    }
    if (keys.names.size() > keys.lists.size()) row.counter = &refs[2 + keys.lists.size()];
    if (!plan.add_if_regular(index, row)) return false;
    call_.note_tensor(refs[0].device);
    call_.note_written({"params", index}, param);
    if (clips_) {
      ListPlan& norm = norm_on(refs[1].device, 0);
      (void)norm.add_if_regular(norm.size(), {{&refs[1]}});  // A part of a regular row is one too.
    }
    return true;
  }

  [[nodiscard]] bool is_dtensor(Any tensor) const {
    return !dtensor_type_.is_none() && nb::isinstance(tensor, dtensor_type_);
  }

  Local local_part(int64_t index, Any param, Any grad) {
    if (!is_dtensor(param) && !is_dtensor(grad)) return {param, grad};
    if (shards_.is_none()) shards_ = optimizer_.attr("_new_shards")();
    const nb::object local = shards_.attr("of_parameter")(index, param, grad);
    call_.note_written({"params", index}, param);
    return {held(local[0]), held(local[1]), nb::cast<int64_t>(local[2]),
            static_cast<uint32_t>(nb::cast<int64_t>(local[3]))};
  }

  /// For any layout, for DTensors, for state that is yet to be made, and for errors.
  void add_any(Any group, ListPlan& plan, const Keys& keys, int64_t index, PyObject** tensors) {
    TensorView views[kMostTensors];
    const TensorView& param = views[0];
    const Local local = local_part(index, tensors[0], tensors[1]);
    call_.read_output({"params", index}, local.param, views[0]);
    call_.read_input({"grads", index}, local.grad, views[1]);
    // No state is made for a parameter that cannot be stepped.
    const Checker check(call_.op(), {"params", index}, param);
    check.input({"params", index}, param, kAnyFloats);
    check.input({"grads", index}, views[1], param.dtype, param.shape);

    Row row{{&views[0], &views[1]}, nullptr, local.first_position};
    nb::object own;
    for (size_t k = 0; k < keys.names.size(); ++k) {
      if (tensors[2 + k] != nullptr || !keys.is_needed(k, param.dtype) || own.is_valid()) continue;
      own = optimizer_.attr("_complete_state")(Any(tensors[0]), group);
    }
    for (size_t k = 0; k < keys.names.size(); ++k) {
      if (!keys.is_needed(k, param.dtype)) continue;
      const bool is_counter = k == keys.lists.size();
      Any tensor = own.is_valid() ? held(own[keys.names[k]]) : tensors[2 + k];
      if (!is_counter && !local.param.is(tensors[0])) {
        tensor = held(shards_.attr("of_state")(keys.names[k], index, Any(tensors[0]), tensor));
      }
      call_.read_output({is_counter ? "steps" : keys.lists[k].name, index}, tensor, views[2 + k]);
      (is_counter ? row.counter : row.views[keys.lists[k].list]) = &views[2 + k];
    }
    plan.add(index, row);
    if (clips_) {
      ListPlan& norm = norm_on(param.device, local.spread);
      norm.add(norm.size(), {{&views[1]}});
    }
  }

  ListPlan& norm_on(Device device, int64_t spread) {
    for (NormPart& part : norms_) {
      if (part.plan.devices()[0] == device && part.spread == spread) return part.plan;
    }
    return norms_.emplace_back(NormPart{norm_plan(call_.op(), "grads", total_count_), spread}).plan;
  }

  /// The first pass over memory. Each part gives a norm, and Python combines them, across devices
  /// and ranks, before the second.
  nb::object measure(Any grad_scale) {
    nb::list parts;
    nb::list spreads;
    for (const auto& [plan, spread] : norms_) {
      spreads.append(spread);
      const Device device = plan.devices()[0];
      PlannedNorm args{&plan, TensorView(nullptr, norm_dtype(plan), {}, device), 2, true,
                       beside("grad_scale", grad_scale, device)};
      const size_t bytes = planned_norm_workspace(args);
      parts.append(allocate(Framework::kTorch, args.out));
      call_.launch(device, bytes, [&](const Context& ctx) { planned_norm(args, ctx); });
    }
    return shards_.is_none() ? optimizer_.attr("_combine_norms")(parts)
                             : shards_.attr("combine_norms")(parts, spreads);
  }

  /// None, or a tensor of one float element, which is copied if it is on another device.
  std::optional<TensorView> beside(const char* name, Any tensor, Device device) {
    if (tensor.is_none()) return {};
    TensorView view = call_.input(name, tensor);
    if (view.device != device) {
      std::ostringstream wanted;
      wanted << device;
      nb::object moved = tensor.attr("to")(wanted.str().c_str());
      view = call_.input(name, moved);
      call_.hold(std::move(moved));
    }
    const Checker check(call_.op(), name, view);
    check.input(name, view, kFloats);
    check.one_aligned_element(name, view);
    return view;
  }

  Call call_;
  Any optimizer_;
  nb::object state_;
  StateCursor cursor_;
  StepProblem extras_;
  bool clips_ = false;
  nb::object grad_name_ = interned("grad");
  size_t total_count_ = 0;
  std::deque<Group> groups_;
  std::vector<NormPart> norms_;
  nb::object dtensor_type_ = helper("dtensor_type")();
  nb::object shards_ = nb::none();
  TensorRef refs_[kBlock * kMostTensors];
};

template <Rule kRule>
nb::object step(Any op, Any optimizer) {
  return Stepper(nb::cast<const char*>(op), optimizer, kRule).run();
}

}  // namespace

void bind_optim(nb::module_& module) {
  define(module, "adam_step", step<Rule::kAdam>);
  define(module, "sgd_step", step<Rule::kSgd>);
}

}  // namespace rabbet::python
