// The functors of the list operators, and which one each operator runs on which lists.
#pragma once

#include "core/math.h"
#include "ops/foreach/kernels.h"
#include "rabbet/multi_tensor_apply.h"

namespace rabbet::detail::RABBET_TARGET {

template <class C>
inline constexpr bool kIsComplex = !std::is_floating_point_v<C>;

template <class C>
RABBET_HOST_DEVICE C as_compute(Complex<double> value) {
  if constexpr (kIsComplex<C>) {
    using Real = decltype(C::re);
    return {static_cast<Real>(value.re), static_cast<Real>(value.im)};
  } else {
    return static_cast<C>(value.re);
  }
}

/// Each tensor's scalar, in the type that its functor computes in.
template <class C>
struct ProblemScalars {
  const ListProblem& problem;

  [[nodiscard]] C record(int64_t tensor) const {
    const Complex<double> number = problem.numbers[tensor * problem.numbers_stride];
    // A real factor scales each part alone: a complex product of infinity and 1 has a NaN part.
    const Complex<double> factor = problem.factor;
    return as_compute<C>(factor.im == 0
                             ? Complex<double>{factor.re * number.re, factor.re * number.im}
                             : factor * number);
  }
};

template <class C>
RABBET_HOST_DEVICE C times_device_scalar(C given, const Strided& scalar) {
  if (scalar.data == nullptr) return given;
  return given * as_compute<C>({load_float<double>(scalar.data, scalar.dtype, 0), 0});
}

template <ListOp kOp, class C>
struct WithScalar {
  Strided device_scalar;
  C scalar = {};

  RABBET_HOST_DEVICE void begin(int64_t /*tensor*/, C given) {
    scalar = times_device_scalar(given, device_scalar);
  }

  RABBET_HOST_DEVICE void operator()(C& x) const {
    if constexpr (kOp == ListOp::kAddScalar) x = x + scalar;
    if constexpr (kOp == ListOp::kMulScalar) x = x * scalar;
    if constexpr (kOp == ListOp::kDivScalar) x = x / scalar;
  }

  RABBET_HOST_DEVICE void operator()(C& x, C other) const {
    if constexpr (kOp == ListOp::kAdd) x = x + scalar * other;
    if constexpr (kOp == ListOp::kMul) x = x * other;
    if constexpr (kOp == ListOp::kDiv) x = x / other;
    if constexpr (kOp == ListOp::kLerp) x = lerp(x, other, scalar);
  }

  RABBET_HOST_DEVICE void operator()(C& x, C a, C b) const {
    if constexpr (kOp == ListOp::kAddcmul) x = x + scalar * (a * b);
    if constexpr (kOp == ListOp::kAddcdiv) x = x + scalar * (a / b);
    if constexpr (kOp == ListOp::kLerpByList) x = lerp(x, a, b);
  }
};

struct Copy {
  template <class To, class From>
  RABBET_HOST_DEVICE void operator()(To& x, From source) const {
    x = static_cast<To>(source);
  }
};

/// There is nothing to do, since the values of a list that is only written start as zeros.
struct Zero {
  template <class Bits>
  RABBET_HOST_DEVICE void operator()(Bits& /*x*/) const {}
};

template <class C>
struct Clamp {
  C low;
  C high;

  RABBET_HOST_DEVICE void operator()(C& x) const { x = smaller(larger(x, low), high); }
};

template <class C>
struct Clip {
  Strided total_norm;
  C max_norm;
  C factor = 0;

  RABBET_HOST_DEVICE void begin(int64_t /*tensor*/) {
    const C norm = load_float<C>(total_norm.data, total_norm.dtype, 0);
    factor = smaller(max_norm / (norm + static_cast<C>(1e-6)), 1);
  }
  RABBET_HOST_DEVICE void operator()(C& x) const { x *= factor; }
};

/// Sums are float64, in which no float32's square overflows or underflows.
template <NormOrder kOrder>
struct Norm {
  using Sum = double;

  RABBET_HOST_DEVICE static Sum identity() { return 0; }
  RABBET_HOST_DEVICE static Sum combine(Sum a, Sum b) {
    return kOrder == NormOrder::kInfinity ? larger_or_nan(a, b) : a + b;
  }
  RABBET_HOST_DEVICE static Sum finish(Sum sum) {
    return kOrder == NormOrder::kTwo ? square_root(sum) : sum;
  }

  RABBET_HOST_DEVICE Sum operator()(double x) const {
    return kOrder == NormOrder::kTwo ? x * x : __builtin_fabs(x);
  }
  template <class Real>
  RABBET_HOST_DEVICE Sum operator()(Complex<Real> z) const {
    const double square = double{z.re} * z.re + double{z.im} * z.im;
    return kOrder == NormOrder::kTwo ? square : square_root(square);
  }
};

template <class Function>
void visit_order(NormOrder order, const Function& function) {
  switch (order) {
    case NormOrder::kOne: return function(Norm<NormOrder::kOne>{});
    case NormOrder::kTwo: return function(Norm<NormOrder::kTwo>{});
    case NormOrder::kInfinity: return function(Norm<NormOrder::kInfinity>{});
  }
}

RABBET_HOST_DEVICE void write_norm(const NormProblem& problem, int64_t index, double norm) {
  const Strided& divisor = problem.divisor;
  if (divisor.data != nullptr) norm /= load_float<double>(divisor.data, divisor.dtype, 0);
  if (problem.out_dtype == DType::kFloat64) {
    static_cast<double*>(problem.out)[index] = norm;
  } else {
    static_cast<float*>(problem.out)[index] = static_cast<float>(norm);
  }
}

using AnyFloats = TypeList<Float16, BFloat16, float, double, Complex<float>, Complex<double>>;

template <class Runner, class T>
void update_typed(const ListProblem& problem, const TypedBatch& batch, void* stream) {
  using C = Compute<T>;
  const auto with_scalar = [&]<ListOp kOp, class... Partners>() {
    if (problem.op != kOp) return;
    Runner::template apply<Update<T>, Partners...>(WithScalar<kOp, C>{problem.device_scalar},
                                                   ProblemScalars<C>{problem}, batch.entries,
                                                   stream);
  };
  const auto plain = [&]<class... Lists>(ListOp op, const auto& functor) {
    if (problem.op == op)
      Runner::template apply<Lists...>(functor, NoExtra{}, batch.entries, stream);
  };

  with_scalar.template operator()<ListOp::kAddScalar>();
  with_scalar.template operator()<ListOp::kMulScalar>();
  with_scalar.template operator()<ListOp::kAdd, Read<T>>();
  with_scalar.template operator()<ListOp::kMul, Read<T>>();
  // The remaining operators get a complex tensor as pairs of reals, or have refused it.
  if constexpr (!kIsComplex<C>) {
    with_scalar.template operator()<ListOp::kDivScalar>();
    with_scalar.template operator()<ListOp::kDiv, Read<T>>();
    with_scalar.template operator()<ListOp::kLerp, Read<T>>();
    with_scalar.template operator()<ListOp::kAddcmul, Read<T>, Read<T>>();
    with_scalar.template operator()<ListOp::kAddcdiv, Read<T>, Read<T>>();
    with_scalar.template operator()<ListOp::kLerpByList, Read<T>, Read<T>>();
    plain.template operator()<Update<T>>(
        ListOp::kClamp, Clamp<C>{static_cast<C>(problem.low), static_cast<C>(problem.high)});
    plain.template operator()<Update<T>>(
        ListOp::kClip, Clip<C>{problem.device_scalar, static_cast<C>(problem.high)});

    // Within a dtype the bits are moved, which keeps a NaN's payload.
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
    plain.template operator()<Write<Bits>>(ListOp::kZero, Zero{});
    visit_float(batch.last_dtype, [&]<class From>(From) {
      if constexpr (std::is_same_v<From, T>) {
        plain.template operator()<Write<Bits>, Read<Bits>>(ListOp::kCopy, Copy{});
      } else {
        plain.template operator()<Write<T>, Read<From>>(ListOp::kCopy, Copy{});
      }
    });
  }
}

template <class Runner>
void update_lists_with(const ListProblem& problem, const TypedBatch& batch, void* stream) {
  visit(AnyFloats{}, batch.dtype,
        [&]<class T>(T) { update_typed<Runner, T>(problem, batch, stream); });
}

template <class Runner>
void sum_lists_with(const NormProblem& problem, const TypedBatch& batch, void* stream) {
  visit(AnyFloats{}, batch.dtype, [&]<class T>(T) {
    visit_order(problem.order, [&](auto norm) {
      Runner::template reduce<Read<T>>(norm, batch.entries, problem.partials, problem.sums, stream);
    });
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
