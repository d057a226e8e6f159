#include "ops/foreach/op.h"
#include "python/call.h"

namespace rabbet::python {
namespace {

using namespace detail;

struct NamedList {
  const char* name;
  Any list;
};

/// Streams the lists into the plan that `make_plan(length)` gives.
ListPlan read_lists(Call& call, std::span<const NamedList> lists, bool writes_first,
                    FunctionRef<ListPlan(size_t)> make_plan) {
  constexpr size_t kMostLists = 3;
  nb::tuple held[kMostLists];
  for (size_t i = 0; i < lists.size(); ++i) held[i] = call.hold_list(lists[i].name, lists[i].list);
  const int64_t count = std::ssize(held[0]);
  ListPlan plan = make_plan(count);
  for (size_t i = 1; i < lists.size(); ++i) plan.check_length(lists[i].name, held[i].size());

  const auto block_rows = static_cast<int64_t>(TensorBlock::rows_for(count));
  TensorBlock blocks[kMostLists];
  for (int64_t index = 0, place = 0; index < count; ++index, ++place) {
    if (place == block_rows) place = 0;
    RefRow plain;
    for (size_t i = 0; i < lists.size(); ++i) {
      if (place == 0) {
        const int64_t rows = smaller(count - index, block_rows);
        borrow_items(held[i], index, blocks[i].resize(rows));
        blocks[i].view(rows);
      }
      plain.refs[i] = blocks[i].refs() + place;
    }
    if (plan.add_if_regular(index, plain)) {
      call.note_tensor(plain.refs[0]->device);
      if (writes_first) call.note_written({lists[0].name, index}, blocks[0].objects()[place]);
      continue;
    }
    TensorView views[kMostLists];
    Row row;
    for (size_t i = 0; i < lists.size(); ++i) {
      const ArgName name(lists[i].name, index);
      PyObject* item = blocks[i].objects()[place];
      i == 0 && writes_first ? call.read_output(name, item, views[i])
                             : call.read_input(name, item, views[i]);
      row.views[i] = &views[i];
    }
    plan.add(index, row);
  }
  return plan;
}

/// One in-place call. The lists are read first, since their framework decides the stream.
class Update {
 public:
  Update(const ListOperator& op, Any tensors, Any a = {}, Any b = {})
      : call(op.name), op_(op), plan_(read(tensors, a, b)) {}

  void read_numbers(Any given) {
    if (is_array(given)) {
      throw TypeError(op_.name, op_.numbers,
                      " is an array; expected a number or a list of numbers.");
    }
    if (!is_list(given)) {
      operands.numbers = call.number(op_.numbers, given);
      return;
    }
    for (const Any item : given) {
      const ArgName name(op_.numbers, std::ssize(numbers_));
      if (is_array(item)) throw TypeError(op_.name, name, " is an array; expected a number.");
      numbers_.push_back(call.number(name, item));
    }
    operands.numbers = std::span<const Number>(numbers_);
  }

  nb::object run() {
    const ListProblem problem = prepare_update(op_, operands, plan_);
    std::vector<Context> contexts;
    for (const Device device : plan_.devices()) {
      contexts.push_back(call.prepare(device, plan_.workspace_bytes()));
    }
    for (const Context& each : contexts) {
      call.launch(each, [&](const Context& ctx) { run_update(problem, plan_, ctx); });
    }
    return call.finish();
  }

  static bool is_list(Any object) {
    return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
  }

  static bool is_list_of_arrays(Any object) {
    return is_list(object) && nb::len(object) > 0 && is_array(object[0]);
  }

  Call call;
  Operands operands;

 private:
  ListPlan read(Any tensors, Any a, Any b) {
    const NamedList lists[] = {{op_.op == ListOp::kClip ? "grads" : "tensors", tensors},
                               {op_.partners[0], a},
                               {op_.partners[1], b}};
    return read_lists(call,
                      std::span(lists, b.is_valid()   ? 3
                                       : a.is_valid() ? 2
                                                      : 1),
                      true, [&](size_t count) { return op_.plan(count); });
  }

  const ListOperator& op_;
  ListPlan plan_;
  std::vector<Number> numbers_;
};

template <const BinaryOperator& kOp>
nb::object with_alpha(Any tensors, Any other, Any alpha) {
  const bool partners = Update::is_list_of_arrays(other);
  Update update(partners ? kOp.with_list : kOp.with_scalar, tensors, partners ? other : Any());
  if (!partners && is_array(other)) {
    std::visit([&](const auto& scalar) { update.operands.numbers = scalar; },
               update.call.scalar(kOp.with_scalar.numbers, other));
  } else if (!partners) {
    update.read_numbers(other);
  }
  update.operands.alpha = update.call.number("alpha", alpha);
  return update.run();
}

template <const BinaryOperator& kOp>
nb::object binary(Any tensors, Any other) {
  return with_alpha<kOp>(tensors, other, nb::int_(1));
}

template <const ListOperator& kOp>
nb::object ternary(Any tensors, Any a, Any b, Any value) {
  Update update(kOp, tensors, a, b);
  update.read_numbers(value);
  return update.run();
}

/// They all share one instance of nanobind's templates, which are slow to compile.
void define_unary(nb::module_& module, const char* name, const ListOperator& op) {
  module.def(name, [&op](Any tensors) { return Update(op, tensors).run(); }, nb::arg().none());
}

nb::object lerp(Any tensors, Any ends, Any weight) {
  if (Update::is_list_of_arrays(weight))
    return Update(kListLerpByList, tensors, ends, weight).run();
  return ternary<kListLerp>(tensors, ends, {}, weight);
}

nb::object copy(Any tensors, Any sources) { return Update(kListCopy, tensors, sources).run(); }

nb::object clamp(Any tensors, Any min, Any max) {
  Update update(kListClamp, tensors);
  update.operands.min = update.call.optional_real("min", min);
  update.operands.max = update.call.optional_real("max", max);
  return update.run();
}

nb::object clip(Any tensors, Any total_norm, Any max_norm) {
  Update update(kListClip, tensors);
  update.operands.numbers = update.call.input("total_norm", total_norm);
  update.operands.max = update.call.real("max_norm", max_norm);
  return update.call.spans_devices() ? nb::borrow(Py_NotImplemented) : update.run();
}

/// Like clip, this returns NotImplemented for tensors on several devices, once it has checked them:
/// moving the results between devices is the framework's job.
nb::object norm(Any tensors, Any ord, Any whole) {
  const bool total = is_truthy(whole);
  Call call(total ? "rabbet.foreach.total_norm" : "rabbet.foreach.norm");
  const NamedList list{"tensors", tensors};
  const ListPlan plan = read_lists(call, {&list, 1}, false, [&](size_t count) {
    return norm_plan(call.op(), list.name, count);
  });
  PlannedNorm args{&plan, {}, call.real("ord", ord), total};
  call.result(args.out, total ? Dims{} : Dims{plan.size()}, norm_dtype(plan));
  if (!call.spans_devices()) return call.run(args, planned_norm_workspace, planned_norm);
  planned_norm_workspace(args);
  return nb::borrow(Py_NotImplemented);
}

}  // namespace

void bind_foreach(nb::module_& module) {
  define(module, "foreach_add_", with_alpha<kListAdd>);
  define(module, "foreach_sub_", with_alpha<kListSub>);
  define(module, "foreach_mul_", binary<kListMul>);
  define(module, "foreach_div_", binary<kListDiv>);
  define(module, "foreach_pow_", binary<kListPow>);
  define(module, "foreach_maximum_", binary<kListMaximum>);
  define(module, "foreach_minimum_", binary<kListMinimum>);
  define(module, "foreach_clamp_min_", binary<kListClampMin>);
  define(module, "foreach_clamp_max_", binary<kListClampMax>);
  define(module, "foreach_lerp_", lerp);
  define(module, "foreach_addcmul_", ternary<kListAddcmul>);
  define(module, "foreach_addcdiv_", ternary<kListAddcdiv>);
  define(module, "foreach_copy_", copy);
  define_unary(module, "foreach_zero_", kListZero);
#define RABBET_BIND(name, enumerator) \
  define_unary(module, "foreach_" #name "_", enumerator##OfList);
  RABBET_UNARY_LIST_FUNCTIONS(RABBET_BIND)
#undef RABBET_BIND
  define(module, "foreach_clamp_", clamp);
  define(module, "foreach_clip_", clip);
  define(module, "foreach_norm", norm);
}

}  // namespace rabbet::python
