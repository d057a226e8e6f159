// Manifold-constrained hyper-connections: batched Sinkhorn, the layer around it, and their
// gradients. The rules that every operator keeps are in tensor.h.
//
// A token has n streams (1 to 8) of width C. `x` is (..., n, C), and `f` and `u` are (..., C), all
// of one float dtype. Sums are formed in the sum dtype, which is float64 for float64 and otherwise
// float32, and rounded once. The gates `pre` and `post` (..., n) and `mix` (..., n, n) have the sum
// dtype. With R = 2n + n * n:
//
//   m     = (weight @ flatten(x)) * rsqrt(mean(x^2) + norm_eps)
//   pre   = sigmoid(scale[0] * m[:n] + bias[:n]) + eps
//   post  = 2 * sigmoid(scale[1] * m[n:2n] + bias[n:2n])
//   mix   = sinkhorn((scale[2] * m[2n:] + bias[2n:]) as n x n, iters, eps)
//   u     = sum over j of pre[j] * x[j]
//   x'[k] = post[k] * f + sum over j of mix[j, k] * x[j]
//
// On a GPU, the products with `weight` and its gradient are in TF32 for 16-bit streams. The
// rounding of m may differ between batch sizes, and between pre and post_pre.
//
// A gradient has the shape and dtype of what it belongs to. Backward functions overwrite their
// results, and sum over tokens in an order that depends on the shapes and the device alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "rabbet/tensor.h"

namespace rabbet::mhc {

struct SinkhornArgs {
  TensorView logits;  ///< (..., n, n) float16, bfloat16, float32 or float64; 1 <= n <= 64.
  TensorView out;     ///< The shape and dtype of logits, and may be logits itself. Overwritten.
  int64_t iters = 20;
  double eps = 1e-6;
  std::optional<double> floor = {};  ///< eps when absent.
};

/// 0 when both tensors are dense and row-major.
[[nodiscard]] size_t sinkhorn_workspace(const SinkhornArgs& args);

/// For each matrix:
///
///   P = softmax(logits, over each row) + floor
///   P = P / (column sums + eps)
///   repeat iters - 1 times:  P = P / (row sums + eps);  P = P / (column sums + eps)
///
/// iters >= 1; eps and floor are finite and not negative. 16-bit floats are computed in float32.
/// A row or column whose sum and eps are both 0 stays 0, and a logit of -inf has softmax 0, even
/// in a row of nothing else. The result is the iterate, converged or not. A matrix's result does
/// not depend on the others; its last bits differ between devices and instruction sets.
void sinkhorn(const SinkhornArgs& args, const Context& ctx);

struct SinkhornBackwardArgs {
  TensorView logits;
  TensorView grad_out;
  TensorView grad_logits;  ///< Overwritten.
  int64_t iters = 20;
  double eps = 1e-6;
  std::optional<double> floor = {};
};

[[nodiscard]] size_t sinkhorn_backward_workspace(const SinkhornBackwardArgs& args);

/// The gradient of the unrolled rounds, which are run again from the logits. A logit of -inf gets
/// 0. Past 20 rounds (10 in float64) the time grows with the square of iters.
void sinkhorn_backward(const SinkhornBackwardArgs& args, const Context& ctx);

/// What turns mixes into gates. Each array is float32 or has the dtype of the mixes.
struct SplitParameters {
  TensorView scale;  ///< (3,)
  TensorView bias;   ///< (R,)
  int64_t n = 4;
  int64_t iters = 20;
  double eps = 1e-6;
};

struct SplitSinkhornArgs {
  TensorView mixes;  ///< m, as (..., R) of any float dtype.
  SplitParameters parameters;
  TensorView pre;  ///< Overwritten, as are post and mix.
  TensorView post;
  TensorView mix;
};

[[nodiscard]] size_t split_sinkhorn_workspace(const SplitSinkhornArgs& args);

/// Makes pre, post and mix from m, by the formulas at the top of this file.
void split_sinkhorn(const SplitSinkhornArgs& args, const Context& ctx);

struct SplitSinkhornBackwardArgs {
  TensorView mixes;
  SplitParameters parameters;
  TensorView grad_pre;
  TensorView grad_post;
  TensorView grad_mix;
  TensorView grad_mixes;  ///< Overwritten, as are those below.
  TensorView grad_scale;
  TensorView grad_bias;
};

[[nodiscard]] size_t split_sinkhorn_backward_workspace(const SplitSinkhornBackwardArgs& args);

/// The gradients of all three inputs. A mix of -inf adds nothing to any.
void split_sinkhorn_backward(const SplitSinkhornBackwardArgs& args, const Context& ctx);

/// The learned part of a connection. Each array is float32 or has x's dtype. A head has only the
/// first n rows and the first scale, and no use for iters.
struct Parameters {
  TensorView weight;  ///< (R, n * C)
  TensorView bias;    ///< (R,)
  TensorView scale;   ///< (3,)
  int64_t iters = 20;
  double eps = 1e-6;
  double norm_eps = 1e-6;
};

struct ParameterGrads {
  TensorView weight;
  TensorView bias;
  TensorView scale;
};

/// What a sublayer gets from the streams, or the gradients of that.
struct Reading {
  TensorView u;
  TensorView post;
  TensorView mix;
};

/// What makes the next streams, or the gradients of that.
struct Update {
  TensorView f;
  TensorView x;
  TensorView post;
  TensorView mix;
};

struct PreArgs {
  TensorView x;
  Parameters parameters;
  Reading out;  ///< Overwritten.
  /// (..., R + 1) of the sum dtype, for the backward pass: m, then the rsqrt. Overwritten.
  std::optional<TensorView> saved = {};
};

[[nodiscard]] size_t pre_workspace(const PreArgs& args);

/// Makes u, post and mix from x. With C = 0, the mean is taken as 0.
void pre(const PreArgs& args, const Context& ctx);

struct PreBackwardArgs {
  TensorView x;
  Parameters parameters;
  TensorView saved;  ///< From pre.
  Reading grad_out;
  TensorView grad_x;  ///< Overwritten, as is grad_parameters.
  ParameterGrads grad_parameters;
  /// Another gradient of x, such as post_backward's. Adding it here gives the same bits as adding
  /// it to grad_x afterwards, and saves two passes over the streams.
  std::optional<TensorView> other_grad_x = {};
};

[[nodiscard]] size_t pre_backward_workspace(const PreBackwardArgs& args);

/// The gradients of x and the parameters. Without tokens, those of the parameters are 0.
void pre_backward(const PreBackwardArgs& args, const Context& ctx);

struct PostArgs {
  Update update;
  TensorView out;  ///< x'. Overwritten.
};

[[nodiscard]] size_t post_workspace(const PostArgs& args);

/// Makes x' by the last formula at the top of this file. Note that mix is applied transposed.
void post(const PostArgs& args, const Context& ctx);

struct PostBackwardArgs {
  Update update;
  TensorView grad_out;
  Update grad_update;  ///< Overwritten.
};

[[nodiscard]] size_t post_backward_workspace(const PostBackwardArgs& args);

/// The gradients of all four inputs.
void post_backward(const PostBackwardArgs& args, const Context& ctx);

struct PostPreArgs {
  Update update;
  Parameters parameters;
  TensorView new_x;  ///< x'. Overwritten, as are those below.
  Reading out;
  std::optional<TensorView> saved = {};  ///< As in PreArgs.
};

[[nodiscard]] size_t post_pre_workspace(const PostPreArgs& args);

/// post, then pre of its rounded result, which is projected as it is written.
void post_pre(const PostPreArgs& args, const Context& ctx);

struct PostPreBackwardArgs {
  Update update;
  Parameters parameters;
  TensorView new_x;  ///< From post_pre, as is saved.
  TensorView saved;
  TensorView grad_new_x;
  Reading grad_out;
  Update grad_update;  ///< Overwritten, as is grad_parameters.
  ParameterGrads grad_parameters;
};

[[nodiscard]] size_t post_pre_backward_workspace(const PostPreBackwardArgs& args);

/// The gradients of all seven inputs: pre_backward with grad_new_x added, then post_backward.
void post_pre_backward(const PostPreBackwardArgs& args, const Context& ctx);

struct HeadArgs {
  TensorView x;
  Parameters parameters;
  TensorView out;                        ///< (..., C). Overwritten.
  std::optional<TensorView> saved = {};  ///< As in PreArgs, but (..., n + 1).
};

[[nodiscard]] size_t head_workspace(const HeadArgs& args);

/// Folds the streams into one at the end of a model, by the formulas for m, pre and u.
void head(const HeadArgs& args, const Context& ctx);

struct HeadBackwardArgs {
  TensorView x;
  Parameters parameters;
  TensorView saved;  ///< From head.
  TensorView grad_out;
  TensorView grad_x;  ///< Overwritten, as is grad_parameters.
  ParameterGrads grad_parameters;
};

[[nodiscard]] size_t head_backward_workspace(const HeadBackwardArgs& args);

/// The gradients of x and the parameters. Without tokens, those of the parameters are 0.
void head_backward(const HeadBackwardArgs& args, const Context& ctx);

}  // namespace rabbet::mhc
