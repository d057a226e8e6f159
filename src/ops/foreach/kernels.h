#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/layout.h"
#include "core/multi_tensor.h"

namespace rabbet::detail {

enum class ListOp : uint8_t {
  kAddScalar,
  kMulScalar,
  kDivScalar,
  kAdd,
  kMul,
  kDiv,
  kLerp,
  kLerpByList,
  kAddcmul,
  kAddcdiv,
  kCopy,
  kZero,
  kClamp,
  kClip,
  kFunction,          ///< A Function of the element, and of the tensor's scalar if it is binary.
  kFunctionWithList,  ///< A binary Function of the element and its partner's.
};

/// Calls ROW(name, enumerator) for each operator `name_` that is a Function of one argument.
#define RABBET_UNARY_LIST_FUNCTIONS(ROW) \
  ROW(abs, kAbs)                         \
  ROW(acos, kAcos)                       \
  ROW(asin, kAsin)                       \
  ROW(atan, kAtan)                       \
  ROW(ceil, kCeil)                       \
  ROW(cos, kCos)                         \
  ROW(cosh, kCosh)                       \
  ROW(erf, kErf)                         \
  ROW(erfc, kErfc)                       \
  ROW(exp, kExp)                         \
  ROW(expm1, kExpm1)                     \
  ROW(floor, kFloor)                     \
  ROW(frac, kFrac)                       \
  ROW(lgamma, kLgamma)                   \
  ROW(log, kLog)                         \
  ROW(log10, kLog10)                     \
  ROW(log1p, kLog1p)                     \
  ROW(log2, kLog2)                       \
  ROW(neg, kNeg)                         \
  ROW(reciprocal, kReciprocal)           \
  ROW(round, kRound)                     \
  ROW(rsqrt, kRsqrt)                     \
  ROW(sigmoid, kSigmoid)                 \
  ROW(sign, kSign)                       \
  ROW(sin, kSin)                         \
  ROW(sinh, kSinh)                       \
  ROW(sqrt, kSqrt)                       \
  ROW(tan, kTan)                         \
  ROW(tanh, kTanh)                       \
  ROW(trunc, kTrunc)

enum class Function : uint8_t {
#define RABBET_ENUMERATOR(name, enumerator) enumerator,
  RABBET_UNARY_LIST_FUNCTIONS(RABBET_ENUMERATOR)
#undef RABBET_ENUMERATOR
      kSquare,
  kCube,
  kMaximum,
  kMinimum,
  kPow,
};

RABBET_HOST_DEVICE bool is_binary(Function function) { return function >= Function::kMaximum; }

struct ListProblem {
  ListOp op;
  /// Tensor i's scalar is factor * numbers[i * numbers_stride], times device_scalar if there is
  /// one.
  const Complex<double>* numbers = nullptr;
  int64_t numbers_stride = 0;
  Complex<double> factor = {1, 0};
  Strided device_scalar = {};
  double low = 0;   ///< The lower bound, for kClamp.
  double high = 0;  ///< The upper bound for kClamp, and max_norm for kClip.
  Function function = {};
};

enum class NormOrder : uint8_t { kOne, kTwo, kInfinity };

struct NormProblem {
  NormOrder order;
  double* partials;  ///< One for each chunk.
  double* sums;      ///< For each tensor: the norm, or for kTwo its square.
  int64_t count;
  void* out;
  DType out_dtype;
  bool total;            ///< `out` is one norm of all the tensors, and not one for each.
  Strided divisor = {};  ///< Divides each norm, unless its data is null.
};

RABBET_DECLARE_KERNELS(
    void update_lists(const ListProblem& problem, const TypedBatch& batch, const Queue& queue);
    void apply_function(const ListProblem& problem, const TypedBatch& batch, const Queue& queue);
    void sum_lists(const NormProblem& problem, const TypedBatch& batch, const Queue& queue);
    void finish_norms(const NormProblem& problem, const Queue& queue);)

}  // namespace rabbet::detail
