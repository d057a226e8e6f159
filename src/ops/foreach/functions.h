// The list operators that apply a function to each element. Memory is their limit, so they share
// two kernels for each dtype, which choose the function at run time: once for a run of elements.
#pragma once

#include "ops/foreach/math.h"
#ifdef __CUDACC__
#include "ops/foreach/trigonometry.h"
#else
#include "ops/foreach/elementary.h"
#endif

namespace rabbet::detail::RABBET_TARGET::elementary {

template <class V>
RABBET_HOST_DEVICE V sigmoid(V x) {
  const V small = exp(-fabs(x));
  return (x < 0 ? small : all<V>(1)) / (1 + small);
}

/// As in PyTorch, the sign of NaN is 0.
template <class V>
RABBET_HOST_DEVICE V sign(V x) {
  return x > 0 ? all<V>(1) : x < 0 ? all<V>(-1) : V{};
}

/// Returns map(f), where f(x) is the function of one argument that `function` names.
template <class V, class Map>
RABBET_HOST_DEVICE auto map_unary(Function function, const Map& map) {
  switch (function) {
    case Function::kAbs: return map([](V x) { return fabs(x); });
    case Function::kAcos: return map([](V x) { return acos(x); });
    case Function::kAsin: return map([](V x) { return asin(x); });
    case Function::kAtan: return map([](V x) { return atan(x); });
    case Function::kCeil: return map([](V x) { return ceil(x); });
    case Function::kCos: return map([](V x) { return cos(x); });
    case Function::kCosh: return map([](V x) { return cosh(x); });
    case Function::kErf: return map([](V x) { return erf(x); });
    case Function::kErfc: return map([](V x) { return erfc(x); });
    case Function::kExp: return map([](V x) { return exp(x); });
    case Function::kExpm1: return map([](V x) { return expm1(x); });
    case Function::kFloor: return map([](V x) { return floor(x); });
    case Function::kFrac: return map([](V x) { return x - trunc(x); });
    case Function::kLgamma: return map([](V x) { return lgamma(x); });
    case Function::kLog: return map([](V x) { return log(x); });
    case Function::kLog10: return map([](V x) { return log10(x); });
    case Function::kLog1p: return map([](V x) { return log1p(x); });
    case Function::kLog2: return map([](V x) { return log2(x); });
    case Function::kNeg: return map([](V x) { return -x; });
    case Function::kReciprocal: return map([](V x) { return 1 / x; });
    case Function::kRound: return map([](V x) { return rint(x); });
    case Function::kRsqrt: return map([](V x) { return rsqrt(x); });
    case Function::kSigmoid: return map([](V x) { return sigmoid(x); });
    case Function::kSign: return map([](V x) { return sign(x); });
    case Function::kSin: return map([](V x) { return sin(x); });
    case Function::kSinh: return map([](V x) { return sinh(x); });
    case Function::kSqrt: return map([](V x) { return sqrt(x); });
    case Function::kTan: return map([](V x) { return tan(x); });
    case Function::kTanh: return map([](V x) { return tanh(x); });
    case Function::kTrunc: return map([](V x) { return trunc(x); });
    case Function::kSquare: return map([](V x) { return x * x; });
    default: return map([](V x) { return x * x * x; });
  }
}

/// The same for f(x, y).
template <class V, class Map>
RABBET_HOST_DEVICE auto map_binary(Function function, const Map& map) {
  switch (function) {
    case Function::kMaximum: return map([](V x, V y) { return larger_or_nan(x, y); });
    case Function::kMinimum: return map([](V x, V y) { return -larger_or_nan(-x, -y); });
    default: return map([](V x, V y) { return pow(x, y); });
  }
}

/// The powers that have a quicker function, as they do in PyTorch.
template <class C>
RABBET_HOST_DEVICE Function power_for(C exponent) {
  if (exponent == 2) return Function::kSquare;
  if (exponent == 3) return Function::kCube;
  if (exponent == -1) return Function::kReciprocal;
  if (exponent == C{0.5}) return Function::kSqrt;
  return exponent == C{-0.5} ? Function::kRsqrt : Function::kPow;
}

/// The functor of both kernels. A back end's Runs<C> applies a function to a run of elements.
template <class Runs, class C>
struct ApplyFunction {
  static constexpr bool kTakesRuns = true;
  static constexpr int kBlocksPerSm = sizeof(C) == 4 ? 4 : 2;

  Function function;
  Strided device_scalar;
  C number = 0;

  RABBET_HOST_DEVICE void begin(int64_t /*tensor*/, C given) {
    number = times_device_scalar(given, device_scalar);
    if (function == Function::kPow) function = power_for(number);
  }

  RABBET_HOST_DEVICE void operator()(auto count, C* x) const {
    is_binary(function) ? Runs::binary(function, count, x, number)
                        : Runs::unary(function, count, x);
  }

  RABBET_HOST_DEVICE void operator()(auto count, C* x, const C* y) const {
    Runs::binary(function, count, x, y);
  }
};

template <class Runner, template <class> class Runs>
void apply_function_with(const ListProblem& problem, const TypedBatch& batch, void* stream) {
  visit_float(batch.dtype, [&]<class T>(T) {
    using C = Compute<T>;
    const ApplyFunction<Runs<C>, C> functor{problem.function, problem.device_scalar};
    if (problem.op == ListOp::kFunction) {
      Runner::template apply<Update<T>>(functor, ProblemScalars<C>{problem}, batch.entries, stream);
    } else {
      Runner::template apply<Update<T>, Read<T>>(functor, NoExtra{}, batch.entries, stream);
    }
  });
}

}  // namespace rabbet::detail::RABBET_TARGET::elementary
