// What the back ends are given. Every array is dense, and one whose type is not stated has the
// type that sums are formed in: double for float64 streams, otherwise float.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/mhc/layer/plan.h"

namespace rabbet::detail {

inline constexpr int kMaxSinkhornSize = 64;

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

/// An array whose float dtype is known only at run time.
struct AnyFloats {
  void* data;
  DType dtype;
};

/// From a token's mixes to its gates. A head has only the first n rows, those of pre.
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
  /// Whether `mixes` is (slices, tokens, rows + 1) shares of the projection, each followed by its
  /// sum of squares. Otherwise it is (tokens, rows), and final.
  bool from_shares;
  AnyFloats mixes;
  int64_t slices;
  void* pre;
  void* post;
  void* mix;
  void* saved;  ///< Null, or (tokens, rows + 1): the mixes, then the norm's factor.
};

struct GatesBackwardProblem {
  MhcShape shape;
  Gating gating;
  /// Whether `mixes` is what the forward pass saved, and `out` takes MhcSlopes. Otherwise they are
  /// (tokens, rows): the mixes and their gradient.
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

/// `f`, `x` and `out` have the dtype of the streams.
struct MhcUpdate {
  const void* f;
  const void* x;
  const void* post;
  const void* mix;
  void* out;
};

/// pre and head, or with `updates` post_pre, where `x` is update.out.
struct MhcPreProblem {
  bool updates;
  MhcUpdate update;
  const void* x;
  AnyFloats weight;
  GatesProblem gates;
  void* u;
  MhcForwardPlan plan;
  uint32_t* exchange;   ///< Scratch, if the plan exchanges: plan.exchange_words.
  int64_t* first_left;  ///< Scratch, if the plan exchanges: a tile's number for each warp.
};

/// `grad_x` may be `grad_out`.
struct MhcPostBackwardProblem {
  MhcShape shape;
  const void* f;
  const void* x;
  const void* post;
  const void* mix;
  const void* grad_out;
  void* grad_f;
  void* grad_x;
  void* grad_post;
  void* grad_mix;
};

struct MhcPreBackwardProblem {
  const void* x;
  AnyFloats weight;
  const void* grad_u;
  const void* addend;  ///< Null, or another gradient of x, to add once this one is rounded.
  GatesBackwardProblem gates;
  void* grad_x;
  AnyFloats grad_weight;
  AnyFloats group_sums;  ///< (plan.groups, rows, n * width); grad_weight itself for one group.
  MhcBackwardPlan plan;
};

// sinkhorn_backward writes the gradient of the logits to problem.out.
RABBET_DECLARE_KERNELS(
    void sinkhorn(const SinkhornProblem& problem, const Queue& queue);
    void sinkhorn_backward(const SinkhornProblem& problem, const void* grad_out,
                           const Queue& queue);
    void mhc_gates(const GatesProblem& problem, const Queue& queue);
    void mhc_gates_backward(const GatesBackwardProblem& problem, const Queue& queue);
    void mhc_pre(const MhcPreProblem& problem, const Queue& queue);
    void mhc_pre_backward(const MhcPreBackwardProblem& problem, const Queue& queue);
    void mhc_post(const MhcShape& shape, const MhcUpdate& update, const Queue& queue);
    void mhc_post_backward(const MhcPostBackwardProblem& problem, const Queue& queue);)

namespace gpu {

/// Updates the streams if asked to, and writes the shares; if the plan exchanges, u as well.
void project_on_tensor_cores(const MhcPreProblem& problem, const Queue& queue);
/// Writes the shares alone.
void project_in_general(const MhcPreProblem& problem, const Queue& queue);

/// From the slopes to grad_x and group_sums.
void project_backward_on_tensor_cores(const MhcPreBackwardProblem& problem, const Queue& queue);
void project_backward_in_general(const MhcPreBackwardProblem& problem, const Queue& queue);

}  // namespace gpu
}  // namespace rabbet::detail
