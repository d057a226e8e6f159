// The half of an optimizer's step that is too slow in Python: the walk through its groups and
// state, which with many small tensors is most of the step. rabbet/optim/_base.py drives it.
//
// Every address is read anew each time. PyTorch gives no notice when a storage is replaced, and
// looking costs no more than checking a cache would.
#include <algorithm>
#include <deque>
#include <string_view>

#include "ops/foreach/op.h"
#include "ops/optim/bind_options.h"
#include "ops/optim/step.h"
#include "python/call.h"

namespace rabbet::python {
namespace {

using namespace detail;

/// Finds each parameter's state without a tensor's hash, which is a Python function. The state was
/// made in the order of the parameters, so the wanted entry nearly always follows the last one.
class StateCursor {
 public:
  explicit StateCursor(Any state) : state_(state) {}

  /// The next entry if it is this parameter's, and otherwise an invalid object.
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

template <size_t kFirst = 0>
AnyRule read_rule(std::string_view name, const GroupOptions& options) {
  if constexpr (kFirst == std::variant_size_v<AnyRule>) {
    throw ValueError(options.call.op(), "there is no rule named '", name, "'.");
  } else {
    using Rule = std::variant_alternative_t<kFirst, AnyRule>;
    return name == Rule::kName ? Rule::read(options) : read_rule<kFirst + 1>(name, options);
  }
}

/// One step of every group. Python calls read() until it returns None, and answers each other
/// result with add(). It then calls measure() if it clips, and last run(), before which nothing
/// has been written.
class OptimizerStep {
 public:
  /// `rule` is a rule's name, or a function that gives it for a group. Only the optimizer's
  /// attributes are read. `dtensor_type` is None if there can be no DTensors.
  OptimizerStep(const nb::str& op, Any rule, Any optimizer, Any dtensor_type)
      : op_(op),
        call_(op_.c_str()),
        state_(optimizer.attr(interned("state"))),
        cursor_(state_),
        dtensor_type_(nb::borrow(dtensor_type)) {
    const StepOptions extras = read_extras(call_, optimizer);
    clips_ = !optimizer.attr(interned("max_grad_norm")).is_none();
    for (const Any group :
         call_.hold_list("param_groups", optimizer.attr(interned("param_groups")))) {
      const auto name =
          nb::isinstance<nb::str>(rule) ? nb::borrow<nb::str>(rule) : nb::str(rule(group));
      add_group(name.c_str(), extras, group);
    }
    if (!groups_.empty()) call_.expect_to_hold(total_count_ * (groups_[0].keys.size() + 1) + 16);
  }

  /// Adds parameters in order, and stops at one that needs Python: a DTensor, or one whose state is
  /// incomplete. Returns None at the end, and otherwise (index, param, grad, found, missing):
  /// of the state that its group needs, a dict of what it has and a list of the other keys.
  nb::object read() {
    while (next_row_ < row_count_ || read_block()) {
      const Group& group = groups_[group_number_];
      PyObject** tensors = block_.objects() + next_row_ * group.width();
      const TensorRef* refs = block_.refs() + next_row_ * group.width();
      index_ = indices_[next_row_++];
      if (add_if_regular(tensors[0], refs)) continue;
      if (!is_dtensor(tensors[0]) && !is_dtensor(tensors[1]) && add_if_complete(tensors, 0, 0)) {
        continue;
      }
      nb::dict found;
      nb::list missing;
      for (size_t k = 0; k < group.keys.size(); ++k) {
        if (tensors[2 + k] == nullptr) {
          missing.append(group.keys[k]);
        } else {
          found[group.keys[k]] = Any(tensors[2 + k]);
        }
      }
      return nb::make_tuple(index_, Any(tensors[0]), Any(tensors[1]), found, missing);
    }
    return nb::none();
  }

  /// Adds the parameter at which read() stopped, as plain tensors: for a DTensor, this rank's
  /// shards. `spread` goes to NormPart, and `first_position` to Entry.
  void add(Any param, Any grad, Any state, int64_t spread, int64_t first_position) {
    const Group& group = groups_[group_number_];
    PyObject* tensors[kMostTensors] = {held(nb::borrow(param)), held(nb::borrow(grad))};
    for (size_t k = 0; k < group.keys.size(); ++k) {
      tensors[2 + k] = held(lookup(state, group.keys[k]));
    }
    if (!add_if_complete(tensors, spread, static_cast<uint32_t>(first_position))) {
      throw ValueError(
          call_.op(), "the state of parameter ", index_,
          " is incomplete or on another device; expected a dict of tensors beside it.");
    }
  }

  /// The first pass over memory. Returns a list with the norm of each NormPart, and one with their
  /// spreads; Python combines them, across devices and ranks.
  nb::object measure(Any grad_scale) {
    nb::list norms;
    nb::list spreads;
    for (const auto& [plan, spread] : norms_) {
      const Device device = plan.devices()[0];
      PlannedNorm args{&plan, TensorView(nullptr, norm_dtype(plan), {}, device), 2, true,
                       beside(call_, "grad_scale", grad_scale, device)};
      const size_t bytes = planned_norm_workspace(args);
      norms.append(allocate(Framework::kTorch, args.out));
      spreads.append(spread);
      call_.launch(device, bytes, [&](const Context& ctx) { planned_norm(args, ctx); });
    }
    return nb::make_tuple(norms, spreads);
  }

  /// The second pass. Each argument is None or a tensor of one element.
  void run(Any grad_norm, Any grad_scale, Any found_inf) {
    // Everything is checked and allocated first, so that a failure leaves no group stepped.
    std::vector<DeviceWork> work;
    for (Group& group : groups_) {
      const ListPlan& plan = group.step.plan();
      for (const Device device : plan.devices()) {
        auto on = std::ranges::find(work, device, &DeviceWork::device);
        if (on == work.end()) {
          on = work.insert(on, {device, beside(call_, "grad_scale", grad_scale, device),
                                beside(call_, "found_inf", found_inf, device),
                                beside(call_, "grad_norm", grad_norm, device)});
        }
        on->steps.emplace_back(&group.step, beside(call_, "lr", group.device_lr, device));
        on->workspace_bytes = larger(on->workspace_bytes, plan.workspace_bytes());
      }
    }
    for (DeviceWork& on : work) on.ctx = call_.prepare(on.device, on.workspace_bytes);
    for (const DeviceWork& on : work) {
      call_.launch(on.ctx, [&](const Context& ctx) {
        for (const auto& [step, lr] : on.steps) {
          step->run({lr, on.grad_scale, on.found_inf, on.grad_norm}, ctx);
        }
      });
    }
    call_.finish();
  }

 private:
  /// A row here is the parameter, its gradient, and one tensor for each of its group's keys.
  static constexpr size_t kMostTensors = kMaxLists + 1;

  struct Group {
    GroupStep step;
    nb::tuple params;
    int64_t first_index;   ///< That of its first parameter, among all the optimizer's.
    nb::object device_lr;  ///< None if lr was read on the host.
    /// The keys of its state: one for each of step.state_lists(), then "step" if it counts.
    std::vector<Any> keys = {};

    [[nodiscard]] size_t width() const { return 2 + keys.size(); }
  };

  /// The gradients on one device that are spread over the ranks in one way.
  struct NormPart {
    ListPlan plan;
    int64_t spread;  ///< As rabbet.foreach._shards numbers those ways; 0 for replicated.
  };

  /// The groups that have parameters on one device. They run in turn, and share one workspace.
  struct DeviceWork {
    Device device;
    std::optional<TensorView> grad_scale;
    std::optional<TensorView> found_inf;
    std::optional<TensorView> grad_norm;
    std::vector<std::pair<GroupStep*, std::optional<TensorView>>> steps = {};  ///< With their lr.
    Context ctx = {};
    size_t workspace_bytes = 0;
  };

  void add_group(const char* rule, StepOptions options, Any given) {
    const GroupOptions reader{call_, given};
    const nb::tuple params = call_.hold_list("params", reader.item("params"));
    const nb::object device_lr = reader.read_into(options);
    groups_.push_back({{call_.op(), read_rule(rule, reader), options, params.size()},
                       params,
                       static_cast<int64_t>(total_count_),
                       device_lr});
    total_count_ += params.size();
    Group& group = groups_.back();
    group.keys.reserve(kMostTensors);
    for (const auto& list : group.step.state_lists()) group.keys.push_back(interned(list.key));
    if (group.step.needs_counters()) group.keys.push_back(interned("step"));
  }

  /// Keeps the object until the step is over, and returns a borrowed pointer, null if it is
  /// invalid.
  PyObject* held(nb::object object) {
    PyObject* borrowed = object.ptr();
    if (borrowed != nullptr) call_.hold(std::move(object));
    return borrowed;
  }

  /// Finds the rows of the next few parameters that have gradients. Returns false if none is left.
  bool read_block() {
    next_row_ = row_count_ = 0;
    while (row_count_ == 0 && group_number_ < groups_.size()) {
      Group& group = groups_[group_number_];
      if (const size_t left = group.params.size() - next_param_; left > 0) {
        find_rows(group, smaller(left, TensorBlock::rows_for(group.params.size())));
      } else {
        group.step.plan().check_memory();
        ++group_number_;
        next_param_ = 0;
      }
    }
    return row_count_ > 0;
  }

  void find_rows(const Group& group, size_t count) {
    const size_t width = group.width();
    params_.resize(count);
    own_states_.resize(count);
    grads_.resize(count);
    indices_.resize(count);
    borrow_items(group.params, next_param_, params_);
    for (size_t i = 0; i < count; ++i) own_states_[i] = cursor_.next_if(params_[i]);
    find_grads(params_, grads_);
    const std::span tensors = block_.resize(count * width);
    for (size_t i = 0; i < count; ++i) {
      if (grads_[i].is_none()) continue;
      if (!own_states_[i].is_valid() && !group.keys.empty())
        own_states_[i] = lookup(state_, params_[i]);
      tensors[row_count_ * width] = params_[i];
      tensors[row_count_ * width + 1] = held(std::move(grads_[i]));
      std::swap(own_states_[row_count_], own_states_[i]);
      indices_[row_count_++] = group.first_index + static_cast<int64_t>(next_param_ + i);
    }
    // One key at a time, the misses in several dicts overlap, and so do those on their tensors.
    constexpr size_t kTogether = 32;
    for (size_t first = 0; first < row_count_; first += kTogether) {
      const size_t end = smaller(first + kTogether, row_count_);
      for (size_t k = 2; k < width; ++k) {
        for (size_t row = first; row < end; ++row) {
          tensors[row * width + k] = peek(own_states_[row], group.keys[k - 2]);
          __builtin_prefetch(tensors[row * width + k]);
        }
      }
      for (size_t row = first; row < end; ++row) {
        for (size_t k = 2; k < width; ++k) held(nb::borrow(tensors[row * width + k]));
        own_states_[row].reset();
      }
    }
    next_param_ += count;
    block_.view(row_count_ * width);
  }

  /// The short way, for a row that ListPlan::add_if_regular takes.
  bool add_if_regular(Any param, const TensorRef* refs) {
    Group& group = groups_[group_number_];
    const auto lists = group.step.state_lists();
    RefRow row{{&refs[0], &refs[1]}};
    for (size_t k = 0; k < lists.size(); ++k) {
      if (lists[k].is_kept_for(refs[0].dtype)) row.refs[lists[k].list] = &refs[2 + k];
    }
    if (group.keys.size() > lists.size()) row.counter = &refs[2 + lists.size()];
    if (!group.step.plan().add_if_regular(index_, row)) return false;
    call_.note_tensor(refs[0].device);
    call_.note_written({"params", index_}, param);
    if (clips_) norm_on(refs[1].device, 0).add_partner_of(group.step.plan(), 1, refs[1].dtype);
    return true;
  }

  /// The long way, which takes any layout and raises the errors. Returns false, and adds nothing,
  /// if some state is missing, or is a 0-d tensor on another device than the parameter.
  bool add_if_complete(PyObject* const* tensors, int64_t spread, uint32_t first_position) {
    Group& group = groups_[group_number_];
    const auto lists = group.step.state_lists();
    TensorView views[kMostTensors];
    const TensorView& param = views[0];
    call_.read_output({"params", index_}, tensors[0], views[0]);
    call_.read_input({"grads", index_}, tensors[1], views[1]);
    // These come first, so that no state is made for a parameter that cannot be stepped.
    const Checker check(call_.op(), {"params", index_}, param);
    check.input({"params", index_}, param, kAnyFloats);
    check.input({"grads", index_}, views[1], param.dtype, param.shape);

    Row row{{&views[0], &views[1]}, nullptr, first_position};
    for (size_t k = 0; k < group.keys.size(); ++k) {
      const bool is_counter = k == lists.size();
      if (!is_counter && !lists[k].is_kept_for(param.dtype)) continue;
      if (tensors[2 + k] == nullptr) return false;
      TensorView& view = views[2 + k];
      call_.read_output({is_counter ? "steps" : lists[k].name, index_}, tensors[2 + k], view);
      if (view.ndim() == 0 && view.device != param.device) return false;
      (is_counter ? row.counter : row.views[lists[k].list]) = &view;
    }
    group.step.plan().add(index_, row);
    if (clips_) {
      ListPlan& norm = norm_on(param.device, spread);
      norm.add(norm.size(), {{&views[1]}});
    }
    return true;
  }

  [[nodiscard]] bool is_dtensor(Any tensor) const {
    return !dtensor_type_.is_none() && nb::isinstance(tensor, dtensor_type_);
  }

  ListPlan& norm_on(Device device, int64_t spread) {
    for (NormPart& part : norms_) {
      if (part.plan.devices()[0] == device && part.spread == spread) return part.plan;
    }
    return norms_.emplace_back(NormPart{norm_plan(call_.op(), "grads", total_count_), spread}).plan;
  }

  nb::str op_;
  Call call_;
  nb::object state_;
  StateCursor cursor_;
  nb::object dtensor_type_;
  bool clips_ = false;
  size_t total_count_ = 0;
  std::deque<Group> groups_;
  std::vector<NormPart> norms_;

  // Where the walk stands: the group, its first parameter past the block, the block's rows, and
  // the index of the parameter that is being added.
  size_t group_number_ = 0;
  size_t next_param_ = 0;
  size_t row_count_ = 0;
  size_t next_row_ = 0;
  TensorBlock block_;
  std::vector<int64_t> indices_;
  int64_t index_ = 0;

  // These are find_rows()'s alone, and are kept so that it need not allocate them each time.
  std::vector<PyObject*> params_;
  std::vector<nb::object> own_states_;
  std::vector<nb::object> grads_;
};

}  // namespace

void bind_optim(nb::module_& module) {
  const auto or_none = nb::arg().none();
  nb::class_<OptimizerStep>(module, "OptimizerStep")
      .def(nb::init<const nb::str&, Any, Any, Any>(), nb::arg(), nb::arg(), nb::arg(), or_none)
      .def("read", &OptimizerStep::read)
      .def("add", &OptimizerStep::add)
      .def("measure", &OptimizerStep::measure, or_none)
      .def("run", &OptimizerStep::run, or_none, or_none, or_none);
  bind_matrix_passes(module);
}

}  // namespace rabbet::python
