// The arithmetic that turns one token's mixes into its gates, and its gradient, for host and
// device. Sinkhorn itself, which makes mix from its logits, is in math.h.
#pragma once

#include <cmath>
#include <cstring>

#include "core/dtypes.h"
#include "core/math.h"
#include "ops/mhc/sinkhorn/kernels.h"

namespace rabbet::detail::RABBET_TARGET {

template <class T>
RABBET_HOST_DEVICE T element(AnyFloats array, int64_t index) {
  return load_float<T>(array.data, array.dtype, index);
}

template <class T>
RABBET_HOST_DEVICE void set_element(AnyFloats array, int64_t index, T value) {
  const auto single = static_cast<float>(value);
  switch (array.dtype) {
    case DType::kFloat32: static_cast<float*>(array.data)[index] = single; break;
    case DType::kFloat64: static_cast<double*>(array.data)[index] = value; break;
    case DType::kFloat16: static_cast<Float16*>(array.data)[index] = Float16(single); break;
    default: static_cast<BFloat16*>(array.data)[index] = BFloat16(single);
  }
}

RABBET_HOST_DEVICE float exponential(float x) { return expf(x); }
RABBET_HOST_DEVICE double exponential(double x) { return exp(x); }

template <class T>
RABBET_HOST_DEVICE T sigmoid(T x) {
  return 1 / (1 + exponential(-x));
}

/// The sigmoid's derivative, in a form that is accurate in both tails, as s * (1 - s) is not.
template <class T>
RABBET_HOST_DEVICE T sigmoid_slope(T x) {
  const T small = exponential(x < 0 ? x : -x);
  return small / ((1 + small) * (1 + small));
}

template <class T>
RABBET_HOST_DEVICE T norm_factor(T squares, int64_t length, double norm_eps) {
  return 1 / square_root(squares / static_cast<T>(larger(length, 1)) + static_cast<T>(norm_eps));
}

/// The rows of pre, of post and of mix each have a scale of their own.
RABBET_HOST_DEVICE int scale_index(int row, int n) { return row < n ? 0 : row < 2 * n ? 1 : 2; }

/// The scale and the bias that turn one row's mix into its logit.
template <class T>
struct RowAffine {
  T scale;
  T bias;

  RABBET_HOST_DEVICE static RowAffine of(const Gating& gating, int row) {
    return {element<T>(gating.scale, scale_index(row, gating.n)), element<T>(gating.bias, row)};
  }
  [[nodiscard]] RABBET_HOST_DEVICE T logit(T mix) const { return scale * mix + bias; }
};

template <class T>
RABBET_HOST_DEVICE T pre_gate(T logit, double eps) {
  return sigmoid(logit) + static_cast<T>(eps);
}

/// Returns a row's logit. Also stores its gate if the row is one of pre or post, and its mix if the
/// problem saves those. The mix is `sum` times `factor`, which is the norm's, or 1 if it is in
/// `sum`.
template <class T>
RABBET_HOST_DEVICE T open_gate(const GatesProblem& problem, int64_t token, int row, T sum, T factor,
                               RowAffine<T> affine) {
  const int n = problem.gating.n;
  const int rows = problem.gating.rows;
  if (problem.saved != nullptr) {
    T* saved = static_cast<T*>(problem.saved) + token * (rows + 1);
    saved[row] = sum * factor;
    if (row == 0) saved[rows] = factor;
  }
  const T logit = affine.logit(sum * factor);
  if (row < n) {
    static_cast<T*>(problem.pre)[token * n + row] = pre_gate(logit, problem.gating.eps);
  } else if (row < 2 * n) {
    static_cast<T*>(problem.post)[token * n + row - n] = 2 * sigmoid(logit);
  }
  return logit;
}

#ifndef __CUDACC__
template <class T>
struct RowAffines {
  explicit RowAffines(const Gating& gating) {
    for (int row = 0; row < gating.rows; ++row) rows[row] = RowAffine<T>::of(gating, row);
  }
  RowAffine<T> rows[kMostMixRows] = {};
};

/// Calls open_gate for every row of a token. The logits of mix are left in problem.mix.
template <class T>
void open_gates(const GatesProblem& problem, int64_t token, const T* sums, T factor,
                const RowAffines<T>& affines) {
  const int n = problem.gating.n;
  for (int row = 0; row < problem.gating.rows; ++row) {
    const T logit = open_gate(problem, token, row, sums[row], factor, affines.rows[row]);
    if (row >= 2 * n) static_cast<T*>(problem.mix)[(token * n - 2) * n + row] = logit;
  }
}

/// The problem that turns the logits of mix into mix, in place.
inline SinkhornProblem matrices_of(const Gating& gating, void* logits, DType dtype, int64_t count) {
  return {logits, logits, dtype, count, gating.n, gating.iters, gating.eps, gating.eps};
}
#endif

template <class T>
RABBET_HOST_DEVICE T mix_of(const GatesBackwardProblem& problem, int64_t token, int row) {
  return element<T>(problem.mixes, token * (problem.gating.rows + problem.from_saved) + row);
}

/// For a row of pre or post, returns the gradient of its logit. For a row of mix, returns the
/// logit, which Sinkhorn's backward pass then replaces with its gradient.
template <class T>
RABBET_HOST_DEVICE T begin_gate_gradient(const GatesBackwardProblem& problem, int64_t token,
                                         int row, T mix, RowAffine<T> affine) {
  const int n = problem.gating.n;
  const T logit = affine.logit(mix);
  if (row >= 2 * n) return logit;
  const T grad = row < n ? static_cast<const T*>(problem.grad_pre)[token * n + row]
                         : 2 * static_cast<const T*>(problem.grad_post)[token * n + row - n];
  return grad * sigmoid_slope(logit);
}

/// `terms` holds the gradients of a token's logits, which are also its terms of the bias's.
/// Appends its terms of the three scales' gradients, and writes problem.out.
template <class T>
RABBET_HOST_DEVICE void end_gate_gradients(const GatesBackwardProblem& problem, int64_t token,
                                           const T* mixes, const RowAffine<T>* affines, T* terms) {
  const int n = problem.gating.n;
  const int rows = problem.gating.rows;
  T along_mixes = 0;
  for (int index = 0; index < problem.gating.scales(); ++index) {
    T sum = 0;
    for (int row = index * n; row < (index == 2 ? rows : index * n + n); ++row) {
      if (terms[row] != 0) sum += terms[row] * mixes[row];  // A mix of -inf adds nothing.
    }
    terms[rows + index] = sum;
    along_mixes += affines[index * n].scale * sum;
  }

  if (!problem.from_saved) {
    for (int row = 0; row < rows; ++row) {
      set_element(problem.out, token * rows + row, affines[row].scale * terms[row]);
    }
    return;
  }
  const MhcSlopes at = slopes_for(n);
  T* slopes = static_cast<T*>(problem.out.data) + token * at.size;
  const T factor = mix_of<T>(problem, token, rows);
  for (int i = 0; i < at.size; ++i) slopes[i] = i < rows ? affines[i].scale * terms[i] * factor : 0;
  for (int j = 0; j < n; ++j) {
    slopes[at.pre + j] = pre_gate(affines[j].logit(mixes[j]), problem.gating.eps);
  }
  const auto length = static_cast<T>(larger(problem.shape.length(), 1));
  slopes[at.shrink] = -along_mixes * factor * factor / length;
}

/// Stores the sum of a term over all tokens, as an element of the bias's or the scale's gradient.
template <class T>
RABBET_HOST_DEVICE void set_term_sum(const GatesBackwardProblem& problem, int term, T sum) {
  const int rows = problem.gating.rows;
  set_element(term < rows ? problem.grad_bias : problem.grad_scale,
              term < rows ? term : term - rows, sum);
}

}  // namespace rabbet::detail::RABBET_TARGET
