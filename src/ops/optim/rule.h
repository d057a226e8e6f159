// What an optimizer's rule is, and the pieces that rules are written with.
//
// A rule is one struct, as in adam.h, and is listed in AnyRule (kernels.h). It has
//
//   its options       as members, with read() to take them from a PyTorch group and check()
//   its state         kMoments, with keeps() and counts_steps() to say what the options need
//   its arithmetic    Update<C>, which computes in C. It is made from the rule on the host. Then
//                     begin(lr, step) is called for each tensor, and operator()(param, grad,
//                     moments...) for each element.
//
// Unscaling, clipping, L2 decay, rounding and the EMA are the same for all rules, and are in
// math.h. Whatever a kernel file calls here is always inlined, so no copy that was compiled for one
// instruction set can be linked into another's kernel.
#pragma once

#include <concepts>
#include <iterator>

#include "core/math.h"
#include "rabbet/detail/multi_tensor.h"
#include "rabbet/error.h"

namespace rabbet::detail::rules {

/// A tensor of the parameter's shape that a rule keeps from one step to the next.
struct Moment {
  const char* key;   ///< In a PyTorch optimizer's state.
  const char* name;  ///< Of the list, in the C++ arguments and in errors.
  /// Whether some options do without it. Update then gets a value that means nothing.
  bool optional = false;
  /// Which of an element's two random numbers rounds it, with stochastic rounding.
  int draw = 0;
};

template <class R>
concept Rule = requires(const R rule, typename R::template Update<float> update) {
  /// The name by which Python asks for it.
  { R::kName } -> std::convertible_to<const char*>;
  { R::kMoments[0] } -> std::convertible_to<Moment>;
  /// How many of the first moments most runs keep. The CPU has a faster kernel for just those.
  { R::kUsualMoments } -> std::convertible_to<size_t>;
  { rule.keeps(size_t{}) } -> std::same_as<bool>;
  { rule.counts_steps() } -> std::same_as<bool>;
  /// The multiple of the parameter that is added to the gradient before Update sees it.
  { rule.l2_decay() } -> std::same_as<double>;
  rule.check("op");
  update.begin(0.0F, 0.0F);
  // The parameter, the gradient, the EMA and the master take the other lists.
  requires std::size(R::kMoments) + 4 <= kMaxLists;
};

/// A rule whose step needs whole matrices. The walk over the parameters checks its rows, takes them
/// into the norm and counts their steps, and leaves the rest to matrices/passes.h.
template <class R>
concept StepsMatrices = R::kStepsMatrices;

inline void check_not_negative(const char* op, const char* name, double value) {
  if (!(value >= 0)) throw ValueError(op, name, " is ", value, "; expected 0 or more.");
}

// nvcc fuses a product into a sum where it pleases, which may differ between the loops for aligned
// and unaligned tensors. With the next two functions it has no choice. No CPU path fuses, so all
// of those agree too.

template <class C>
RABBET_HOST_DEVICE C times(C a, C b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<C, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

template <class C>
RABBET_HOST_DEVICE C times_plus(C a, C b, C c) {
#ifdef __CUDA_ARCH__
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

/// a / (sqrt(b) * scale + offset). On the GPU the root and the quotient of floats are within 2 ulp
/// over the whole range. The exact ones are subroutines, too slow to keep up with 16-bit data.
template <class C>
RABBET_HOST_DEVICE C over_root(C a, C b, C scale, C offset) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<C, float>) {
    float result;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(b));
    asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(fma(result, scale, offset)));
    return result;
  }
#endif
  return a / times_plus(square_root(b), scale, offset);
}

}  // namespace rabbet::detail::rules
