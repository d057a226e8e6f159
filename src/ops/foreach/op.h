// The list operators on a ListPlan. The public functions fill the plan from views; the binding
// streams arrays into it, and so looks at each only once.
#pragma once

#include <optional>
#include <variant>

#include "ops/foreach/kernels.h"
#include "rabbet/foreach.h"

namespace rabbet::detail {

using foreach::Number;

inline constexpr DTypeSet kAnyFloats = kFloats | kComplexes;

/// Describes one in-place operator, for both the public function and the binding.
struct ListOperator {
  const char* name;
  ListOp op;
  DTypeSet dtypes;
  const char* numbers = nullptr;  ///< The name of its argument that takes numbers.
  const char* partners[2] = {};   ///< The names of its further lists.
  double alpha_sign = 0;          ///< 1 for add_, -1 for sub_, and 0 where alpha is ignored.
  Function function = {};

  /// An empty plan for `count` rows, each of which is a tensor and then its partners.
  [[nodiscard]] ListPlan plan(size_t count) const;
};

struct BinaryOperator {
  ListOperator with_scalar;
  ListOperator with_list;

  constexpr BinaryOperator(const char* name, ListOp scalar_op, ListOp list_op, DTypeSet dtypes,
                           double alpha_sign)
      : with_scalar{name, scalar_op, dtypes, "other", {}, alpha_sign},
        with_list{name, list_op, dtypes, "other", {"other"}, alpha_sign} {}

  constexpr BinaryOperator(const char* name, Function function, const char* other = "other")
      : with_scalar{name, ListOp::kFunction, kFloats, other, {}, 0, function},
        with_list{name, ListOp::kFunctionWithList, kFloats, other, {other}, 0, function} {}
};

inline constexpr BinaryOperator kListAdd{"rabbet.foreach.add_", ListOp::kAddScalar, ListOp::kAdd,
                                         kAnyFloats, 1};
inline constexpr BinaryOperator kListSub{"rabbet.foreach.sub_", ListOp::kAddScalar, ListOp::kAdd,
                                         kAnyFloats, -1};
inline constexpr BinaryOperator kListMul{"rabbet.foreach.mul_", ListOp::kMulScalar, ListOp::kMul,
                                         kAnyFloats, 0};
inline constexpr BinaryOperator kListDiv{"rabbet.foreach.div_", ListOp::kDivScalar, ListOp::kDiv,
                                         kFloats, 0};
inline constexpr BinaryOperator kListPow{"rabbet.foreach.pow_", Function::kPow, "exponent"};
inline constexpr BinaryOperator kListMaximum{"rabbet.foreach.maximum_", Function::kMaximum};
inline constexpr BinaryOperator kListMinimum{"rabbet.foreach.minimum_", Function::kMinimum};
inline constexpr BinaryOperator kListClampMin{"rabbet.foreach.clamp_min_", Function::kMaximum};
inline constexpr BinaryOperator kListClampMax{"rabbet.foreach.clamp_max_", Function::kMinimum};
inline constexpr ListOperator kListLerpByList{
    "rabbet.foreach.lerp_", ListOp::kLerpByList, kFloats, "weight", {"ends", "weight"}};
inline constexpr ListOperator kListLerp{
    "rabbet.foreach.lerp_", ListOp::kLerp, kFloats, "weight", {"ends"}};
inline constexpr ListOperator kListAddcmul{
    "rabbet.foreach.addcmul_", ListOp::kAddcmul, kFloats, "value", {"a", "b"}};
inline constexpr ListOperator kListAddcdiv{
    "rabbet.foreach.addcdiv_", ListOp::kAddcdiv, kFloats, "value", {"a", "b"}};
inline constexpr ListOperator kListCopy{
    "rabbet.foreach.copy_", ListOp::kCopy, kAnyFloats, nullptr, {"sources"}};
inline constexpr ListOperator kListZero{"rabbet.foreach.zero_", ListOp::kZero, kAnyFloats};
inline constexpr ListOperator kListClamp{"rabbet.foreach.clamp_", ListOp::kClamp, kFloats};
inline constexpr ListOperator kListClip{"rabbet.foreach.clip_grad_norm_", ListOp::kClip, kAnyFloats,
                                        "total_norm"};

#define RABBET_DESCRIBE(name, enumerator)                                      \
  inline constexpr ListOperator enumerator##OfList{                            \
      "rabbet.foreach." #name "_", ListOp::kFunction, kFloats, nullptr, {}, 0, \
      Function::enumerator};
RABBET_UNARY_LIST_FUNCTIONS(RABBET_DESCRIBE)
#undef RABBET_DESCRIBE

/// An operator's arguments besides its lists.
struct Operands {
  std::variant<Number, std::span<const Number>, TensorView> numbers = Number(1);
  Number alpha = 1;
  std::optional<double> min = {};
  std::optional<double> max = {};  ///< The upper bound for kClamp, and max_norm for kClip.
};

/// Checks the operands against a filled plan. The result points into `operands`.
ListProblem prepare_update(const ListOperator& op, const Operands& operands, ListPlan& plan);

/// Updates the tensors that are on ctx.device.
void run_update(const ListProblem& problem, const ListPlan& plan, const Context& ctx);

/// An empty plan for a norm's one list. Its rows must be numbered from 0, without gaps.
ListPlan norm_plan(const char* op, const char* name, size_t count);

/// The dtype of the norms: float64 if any tensor is float64 or complex128, otherwise float32.
DType norm_dtype(const ListPlan& plan);

struct PlannedNorm {
  const ListPlan* plan;
  TensorView out;
  double ord;
  bool total;
  std::optional<TensorView> grad_scale = {};  ///< Divides the result.
};

size_t planned_norm_workspace(const PlannedNorm& args);
void planned_norm(const PlannedNorm& args, const Context& ctx);

}  // namespace rabbet::detail
