// What the back ends of the layer are given. Every array is dense, and one whose type is not stated
// has the type that sums are formed in: double for float64 streams, otherwise float.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/mhc/layer/plan.h"
#include "ops/mhc/sinkhorn/kernels.h"

namespace rabbet::detail {

/// The arrays of post. `f`, `x` and `out` have the dtype of the streams.
struct MhcUpdate {
  const void* f;
  const void* x;
  const void* post;
  const void* mix;
  void* out;
};

/// For pre and head. With `updates` it is for post_pre, and `x` is update.out.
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
  const void* addend;  ///< Null, or another gradient of x, added after this one is rounded.
  GatesBackwardProblem gates;
  void* grad_x;
  AnyFloats grad_weight;
  AnyFloats group_sums;  ///< (plan.groups, rows, n * width); grad_weight itself for one group.
  MhcBackwardPlan plan;
};

RABBET_DECLARE_KERNELS(
    void mhc_pre(const MhcPreProblem& problem, const Queue& queue);
    void mhc_pre_backward(const MhcPreBackwardProblem& problem, const Queue& queue);
    void mhc_post(const MhcShape& shape, const MhcUpdate& update, const Queue& queue);
    void mhc_post_backward(const MhcPostBackwardProblem& problem, const Queue& queue);)

namespace gpu {

/// Updates the streams if asked to, and writes the shares; if the plan exchanges, u as well.
void project_few_streams(const MhcPreProblem& problem, const Queue& queue);
/// Writes the shares, for any shape.
void project_in_general(const MhcPreProblem& problem, const Queue& queue);

/// Both make grad_x and group_sums from the tokens' slopes.
void project_few_streams_backward(const MhcPreBackwardProblem& problem, const Queue& queue);
void project_backward_in_general(const MhcPreBackwardProblem& problem, const Queue& queue);

}  // namespace gpu
}  // namespace rabbet::detail
