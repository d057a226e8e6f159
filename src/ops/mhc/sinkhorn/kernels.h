// What the back ends of Sinkhorn and of the gates are given. Every array is dense, and one whose
// type is not stated has the type that sums are formed in: double for float64, otherwise float.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/mhc/shape.h"

namespace rabbet::detail {

/// Matrices of `dtype`, one after another. `out` is either `logits` or apart from it.
struct SinkhornProblem {
  const void* logits;
  void* out;
  DType dtype;
  int64_t count;
  int n;
  int iters;
  double eps;
  double floor;
};

/// The parameters that turn a token's mixes into its gates. A head has only the first n rows, which
/// are those of pre.
struct Gating {
  int n;
  int rows;
  AnyFloats bias;
  AnyFloats scale;
  int iters;
  double eps;
  double norm_eps = 0;

  [[nodiscard]] RABBET_HOST_DEVICE bool is_head() const { return rows == n; }
  [[nodiscard]] RABBET_HOST_DEVICE int scales() const { return is_head() ? 1 : 3; }
  /// How many numbers the bias and the scale have together.
  [[nodiscard]] RABBET_HOST_DEVICE int terms() const { return rows + scales(); }
};

struct GatesProblem {
  MhcShape shape;
  Gating gating;
  /// If true, `mixes` is (slices, tokens, rows + 1): what each slice of the columns adds to the
  /// projection and, last, to the sum of squares. Those are the slice's shares. If false, it is
  /// (tokens, rows), already summed and normalised.
  bool from_shares;
  AnyFloats mixes;
  int64_t slices;
  void* pre;
  void* post;
  void* mix;
  void* saved;  ///< Null, or (tokens, rows + 1): the mixes, then the norm's factor.
};

/// The gates' backward pass leaves the layer's a record of `size` numbers for each token, its
/// slopes. They are the factors of
///
///   grad_x[j] = slopes[pre + j] * grad_u + slopes[shrink] * x[j]
///               + sum over the weight's rows r of slopes[r] * weight[r, j]
///
/// and the members are their places in the record. Unused places hold 0.
struct MhcSlopes {
  int pre;
  int shrink;
  int size;
};
RABBET_HOST_DEVICE constexpr MhcSlopes slopes_for(int n) {
  const int streams = n <= kFewStreams ? kFewStreams : kMaxStreams;
  return {mix_rows(streams), mix_rows(streams) + streams, mix_rows(streams) + 2 * streams};
}

/// The gradients of bias and scale are summed over batches of this many tokens first.
RABBET_HOST_DEVICE constexpr int gate_batch(int n) { return n <= kFewStreams ? 32 : 16; }
RABBET_HOST_DEVICE int64_t gate_batches(const MhcShape& shape) {
  return ceil_div(shape.tokens, gate_batch(shape.n));
}

struct GatesBackwardProblem {
  MhcShape shape;
  Gating gating;
  /// If true, `mixes` is what the layer's forward pass saved, and `out` gets each token's slopes.
  /// If false, both are (tokens, rows): the mixes and their gradient.
  bool from_saved;
  AnyFloats mixes;
  AnyFloats out;
  void* grad_pre;
  const void* grad_post;
  const void* grad_mix;
  void* batch_sums;  ///< Scratch: (gating.terms(), gate_batches(shape)).
  AnyFloats grad_bias;
  AnyFloats grad_scale;
};

RABBET_DECLARE_KERNELS(void sinkhorn(const SinkhornProblem& problem, const Queue& queue);
                       /// Writes the gradient of the logits to problem.out.
                       void sinkhorn_backward(const SinkhornProblem& problem, const void* grad_out,
                                              const Queue& queue);
                       void mhc_gates(const GatesProblem& problem, const Queue& queue);
                       void mhc_gates_backward(const GatesBackwardProblem& problem,
                                               const Queue& queue);)

}  // namespace rabbet::detail
