#include "ops/foreach/op.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/frame.h"

namespace rabbet::detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Complex<double> kOne = {1, 0};
constexpr Complex<double> kNan = {std::numeric_limits<double>::quiet_NaN(), 0};

/// Throws if a real tensor is given a complex number. Tensor i's is numbers[i * stride].
void check_real(const ListPlan& plan, const char* name, const Number* numbers, int64_t stride) {
  if (stride == 0 && numbers->imag() == 0) return;
  for (const ListPlan::Part& part : plan.parts()) {
    if (kComplexes.contains(part.dtype)) continue;
    for (const Entry& entry : part.entries) {
      const Number number = numbers[entry.index * stride];
      if (number.imag() == 0) continue;
      throw TypeError(plan.op(), name, " is the complex number ", number, ", but tensors[",
                      entry.index, "] has dtype ", part.dtype, "; expected a real number.");
    }
  }
}

NormOrder check_order(const char* op, double ord) {
  if (ord == 1) return NormOrder::kOne;
  if (ord == 2) return NormOrder::kTwo;
  if (ord == kInfinity) return NormOrder::kInfinity;
  throw ValueError(op, "ord is ", ord, "; expected 1, 2 or inf.");
}

size_t size_or_run(const PlannedNorm& args, const Context* ctx) {
  const ListPlan& plan = *args.plan;
  const char* op = plan.op();
  Checker(op, "out", args.out)
      .output("out", args.out, DTypeSet(DType::kFloat32) | DType::kFloat64,
              args.total ? Dims{} : Dims{plan.size()});
  Frame frame(op, args.out.device, ctx);
  NormProblem problem{check_order(op, args.ord),
                      frame.take<double>(plan.chunks()),
                      frame.take<double>(plan.size()),
                      plan.size(),
                      frame.dense_output(args.out),
                      args.out.dtype,
                      args.total};
  if (const auto& scale = args.grad_scale) {
    Checker(op, "out", args.out).input("grad_scale", *scale, kFloats);
    plan.check_shared_scalar("grad_scale", *scale);
    problem.divisor = {scale->data, scale->dtype, 0};
  }
  void* staging = frame.take<char>(static_cast<int64_t>(plan.workspace_bytes()));
  return frame.run([&](const Queue& queue) {
    const Context inner{args.out.device, queue.stream, staging, plan.workspace_bytes()};
    plan.check_context(inner);
    plan.run(inner, [&](const TypedBatch& batch, const Queue&) {
      RABBET_KERNEL(queue.caps, sum_lists)(problem, batch, queue);
    });
    if (args.out.numel() > 0) RABBET_KERNEL(queue.caps, finish_norms)(problem, queue);
  });
}

}  // namespace

ListPlan ListOperator::plan(size_t count) const {
  const bool copies = op == ListOp::kCopy;
  const ListRole roles[] = {
      {op == ListOp::kClip ? "grads" : "tensors", !copies && op != ListOp::kZero, true},
      {partners[0], true, false, copies ? Match::kAnyFloat : Match::kSame},
      {partners[1], true, false}};
  return {name,
          std::span(roles, partners[1] != nullptr   ? 3
                           : partners[0] != nullptr ? 2
                                                    : 1),
          dtypes, count};
}

ListProblem prepare_update(const ListOperator& op, const Operands& operands, ListPlan& plan) {
  ListProblem problem{.op = op.op,
                      .numbers = &kOne,
                      .low = operands.min.value_or(-kInfinity),
                      .high = operands.max.value_or(kInfinity),
                      .function = op.function};
  if (const auto* scalar = std::get_if<TensorView>(&operands.numbers)) {
    plan.check_shared_scalar(op.numbers, *scalar);
    problem.device_scalar = {scalar->data, scalar->dtype, 0};
  } else {
    const Number* numbers = std::get_if<Number>(&operands.numbers);
    if (const auto* each = std::get_if<std::span<const Number>>(&operands.numbers)) {
      plan.check_length(op.numbers, each->size());
      numbers = each->data();
      problem.numbers_stride = 1;
    }
    check_real(plan, op.numbers, numbers, problem.numbers_stride);
    problem.numbers = reinterpret_cast<const Complex<double>*>(numbers);
  }
  if (op.alpha_sign != 0) {
    check_real(plan, "alpha", &operands.alpha, 0);
    problem.factor = {op.alpha_sign * operands.alpha.real(), op.alpha_sign * operands.alpha.imag()};
  }
  if (op.op == ListOp::kClamp) {
    if (!operands.min && !operands.max) {
      throw ValueError(op.name, "neither min nor max is given; expected at least one.");
    }
    // A NaN bound makes every element NaN, which spares the usual case a test for each element.
    if (std::isnan(problem.low) || std::isnan(problem.high)) problem = {ListOp::kAddScalar, &kNan};
  }
  const bool treats_parts_alike = op.op == ListOp::kCopy || op.op == ListOp::kZero ||
                                  op.op == ListOp::kClip ||
                                  (op.op == ListOp::kAdd && problem.factor.im == 0);
  if (treats_parts_alike) plan.view_complex_as_real();
  return problem;
}

void run_update(const ListProblem& problem, const ListPlan& plan, const Context& ctx) {
  plan.run(ctx, [&](const TypedBatch& batch, const Queue& queue) {
    if (problem.op == ListOp::kFunction || problem.op == ListOp::kFunctionWithList) {
      RABBET_KERNEL(queue.caps, apply_function)(problem, batch, queue);
    } else {
      RABBET_KERNEL(queue.caps, update_lists)(problem, batch, queue);
    }
  });
}

ListPlan norm_plan(const char* op, const char* name, size_t count) {
  const ListRole role{name, true, false};
  return {op, {&role, 1}, kAnyFloats, count};
}

DType norm_dtype(const ListPlan& plan) {
  const bool wide = std::ranges::any_of(plan.parts(), [](const ListPlan::Part& part) {
    return part.dtype == DType::kFloat64 || part.dtype == DType::kComplex128;
  });
  return wide ? DType::kFloat64 : DType::kFloat32;
}

RABBET_DEFINE_OPERATOR(planned_norm, PlannedNorm)

}  // namespace rabbet::detail

namespace rabbet::foreach {
namespace {

using namespace detail;

size_t update(const ListOperator& op, std::initializer_list<TensorList> lists,
              const Operands& operands, const Context* ctx) {
  ListPlan plan = op.plan(lists.begin()->size());
  plan.add_lists(lists);
  const ListProblem problem = prepare_update(op, operands, plan);
  if (ctx != nullptr) {
    plan.check_context(*ctx);
    run_update(problem, plan, *ctx);
  }
  return plan.workspace_bytes();
}

template <class Variant>
Operands with_numbers(const Variant& given, Number alpha = 1) {
  Operands operands{.alpha = alpha};
  std::visit(
      [&]<class T>(const T& value) {
        if constexpr (!std::is_same_v<T, TensorList>) operands.numbers = value;
      },
      given);
  return operands;
}

template <const BinaryOperator& kOp>
size_t binary(const BinaryArgs& args, const Context* ctx) {
  const Operands operands = with_numbers(args.other, args.alpha);
  if (const auto* others = std::get_if<TensorList>(&args.other)) {
    return update(kOp.with_list, {args.tensors, *others}, operands, ctx);
  }
  return update(kOp.with_scalar, {args.tensors}, operands, ctx);
}

template <const ListOperator& kOp>
size_t ternary(const TernaryArgs& args, const Context* ctx) {
  return update(kOp, {args.tensors, args.a, args.b}, with_numbers(args.value), ctx);
}

template <const ListOperator& kOp>
size_t unary(const UnaryArgs& args, const Context* ctx) {
  return update(kOp, {args.tensors}, {}, ctx);
}

size_t run_lerp(const LerpArgs& args, const Context* ctx) {
  if (!args.weights.empty()) {
    return update(kListLerpByList, {args.tensors, args.ends, args.weights}, {}, ctx);
  }
  return update(kListLerp, {args.tensors, args.ends}, with_numbers(args.weight), ctx);
}

size_t run_copy(const CopyArgs& args, const Context* ctx) {
  return update(kListCopy, {args.tensors, args.sources}, {}, ctx);
}

size_t run_clamp(const ClampArgs& args, const Context* ctx) {
  return update(kListClamp, {args.tensors}, {.min = args.min, .max = args.max}, ctx);
}

size_t run_clip(const ClipArgs& args, const Context* ctx) {
  return update(kListClip, {args.tensors}, {.numbers = args.total_norm, .max = args.max_norm}, ctx);
}

template <bool kTotal>
size_t run_norm(const NormArgs& args, const Context* ctx) {
  ListPlan plan = norm_plan(kTotal ? "rabbet.foreach.total_norm" : "rabbet.foreach.norm", "tensors",
                            args.tensors.size());
  plan.add_lists({&args.tensors, 1});
  return size_or_run({&plan, args.out, args.ord, kTotal}, ctx);
}

}  // namespace

RABBET_DEFINE_PAIR(add_, add_workspace, BinaryArgs, binary<kListAdd>)
RABBET_DEFINE_PAIR(sub_, sub_workspace, BinaryArgs, binary<kListSub>)
RABBET_DEFINE_PAIR(mul_, mul_workspace, BinaryArgs, binary<kListMul>)
RABBET_DEFINE_PAIR(div_, div_workspace, BinaryArgs, binary<kListDiv>)
RABBET_DEFINE_PAIR(pow_, pow_workspace, BinaryArgs, binary<kListPow>)
RABBET_DEFINE_PAIR(maximum_, maximum_workspace, BinaryArgs, binary<kListMaximum>)
RABBET_DEFINE_PAIR(minimum_, minimum_workspace, BinaryArgs, binary<kListMinimum>)
RABBET_DEFINE_PAIR(clamp_min_, clamp_min_workspace, BinaryArgs, binary<kListClampMin>)
RABBET_DEFINE_PAIR(clamp_max_, clamp_max_workspace, BinaryArgs, binary<kListClampMax>)
RABBET_DEFINE_PAIR(lerp_, lerp_workspace, LerpArgs, run_lerp)
RABBET_DEFINE_PAIR(addcmul_, addcmul_workspace, TernaryArgs, ternary<kListAddcmul>)
RABBET_DEFINE_PAIR(addcdiv_, addcdiv_workspace, TernaryArgs, ternary<kListAddcdiv>)
RABBET_DEFINE_PAIR(copy_, copy_workspace, CopyArgs, run_copy)
RABBET_DEFINE_PAIR(zero_, zero_workspace, UnaryArgs, unary<kListZero>)
RABBET_DEFINE_PAIR(clamp_, clamp_workspace, ClampArgs, run_clamp)
RABBET_DEFINE_PAIR(clip_, clip_workspace, ClipArgs, run_clip)
RABBET_DEFINE_PAIR(norm, norm_workspace, NormArgs, run_norm<false>)
RABBET_DEFINE_PAIR(total_norm, total_norm_workspace, NormArgs, run_norm<true>)

#define RABBET_DEFINE(name, enumerator) \
  RABBET_DEFINE_PAIR(name##_, name##_workspace, UnaryArgs, unary<enumerator##OfList>)
RABBET_UNARY_LIST_FUNCTIONS(RABBET_DEFINE)
#undef RABBET_DEFINE

}  // namespace rabbet::foreach
