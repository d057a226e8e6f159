// Sinkhorn and split_sinkhorn, and their gradients: checks and staging.
#include "ops/mhc/arguments.h"
#include "ops/mhc/sinkhorn/kernels.h"
#include "rabbet/mhc.h"

namespace rabbet::mhc {
namespace {

using namespace detail;

/// Checks the shape and the options. The problem's arrays are left null.
template <class Args>
SinkhornProblem describe_matrices(const MhcArguments& call, const Args& args) {
  const TensorView& logits = args.logits;
  const int64_t n = last_size(logits.shape);
  if (logits.ndim() < 2 || last_size(logits.shape, 1) != n || n < 1 || n > kMaxSinkhornSize) {
    throw ValueError(call.op, "logits has shape ", logits.shape,
                     "; expected (..., n, n) with n from 1 to ", kMaxSinkhornSize, ".");
  }
  return {.logits = nullptr,
          .out = nullptr,
          .dtype = logits.dtype,
          .count = logits.numel() / (n * n),
          .n = static_cast<int>(n),
          .iters = call.rounds(args.iters),
          .eps = call.offset("eps", args.eps),
          .floor = call.offset("floor", args.floor.value_or(args.eps))};
}

size_t size_or_run(const SinkhornArgs& args, const Context* ctx) {
  const TensorView& logits = args.logits;
  MhcArguments call("rabbet.mhc.sinkhorn", "logits", logits, ctx);
  SinkhornProblem problem = describe_matrices(call, args);
  call.check.output("out", args.out, logits.dtype, logits.shape);
  Frame& frame = call.frame;
  if (args.out.data == logits.data && args.out.strides == logits.strides) {
    problem.logits = problem.out = frame.dense_in_place(logits);
  } else {
    problem.logits = frame.dense_input(logits);
    problem.out = frame.dense_output(args.out);
  }
  return frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, sinkhorn)(problem, queue); });
}

size_t size_or_run(const SinkhornBackwardArgs& args, const Context* ctx) {
  const TensorView& logits = args.logits;
  MhcArguments call("rabbet.mhc.sinkhorn_backward", "logits", logits, ctx);
  SinkhornProblem problem = describe_matrices(call, args);
  problem.logits = call.frame.dense_input(logits);
  const void* grad_out = call.input("grad_out", args.grad_out, logits.dtype, logits.shape);
  problem.out = call.gradient("grad_logits", args.grad_logits, logits).data;
  return call.frame.run([&](const Queue& queue) {
    RABBET_KERNEL(queue.caps, sinkhorn_backward)(problem, grad_out, queue);
  });
}

template <class Problem>
Problem describe_split(MhcArguments& call, const TensorView& mixes,
                       const SplitParameters& parameters) {
  call.check.range("n", parameters.n, 1, kMaxStreams);
  const int n = static_cast<int>(parameters.n);
  const int rows = mix_rows(n);
  if (last_size(mixes.shape) != rows) {
    throw ValueError(call.op, "mixes has shape ", mixes.shape, ", but n is ", n,
                     "; expected (..., ", rows, ").");
  }
  Problem problem{};
  problem.shape = {mixes.dtype, count_tokens(mixes.shape, 1), n, 0};
  problem.mixes = {const_cast<void*>(call.frame.dense_input(mixes)), mixes.dtype};
  problem.gating = {n,
                    rows,
                    call.parameter("bias", parameters.bias, mixes.dtype, {rows}),
                    call.parameter("scale", parameters.scale, mixes.dtype, {3}),
                    call.rounds(parameters.iters),
                    call.offset("eps", parameters.eps)};
  return problem;
}

size_t size_or_run(const SplitSinkhornArgs& args, const Context* ctx) {
  MhcArguments call("rabbet.mhc.split_sinkhorn", "mixes", args.mixes, ctx);
  auto problem = describe_split<GatesProblem>(call, args.mixes, args.parameters);
  const int n = problem.shape.n;
  const DType dtype = problem.shape.sum_dtype();
  problem.pre = call.output("pre", args.pre, dtype, with_last(args.mixes.shape, n));
  problem.post = call.output("post", args.post, dtype, args.pre.shape);
  problem.mix = call.output("mix", args.mix, dtype, with_ending(args.pre.shape, 0, {n}));
  return call.frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, mhc_gates)(problem, queue); });
}

size_t size_or_run(const SplitSinkhornBackwardArgs& args, const Context* ctx) {
  MhcArguments call("rabbet.mhc.split_sinkhorn_backward", "mixes", args.mixes, ctx);
  auto problem = describe_split<GatesBackwardProblem>(call, args.mixes, args.parameters);
  const int n = problem.shape.n;
  const DType dtype = problem.shape.sum_dtype();
  const Dims gates = with_last(args.mixes.shape, n);
  problem.grad_pre = call.input("grad_pre", args.grad_pre, dtype, gates);
  problem.grad_post = call.input("grad_post", args.grad_post, dtype, gates);
  problem.grad_mix = call.input("grad_mix", args.grad_mix, dtype, with_ending(gates, 0, {n}));
  problem.out = call.gradient("grad_mixes", args.grad_mixes, args.mixes);
  problem.grad_scale = call.gradient("grad_scale", args.grad_scale, args.parameters.scale);
  problem.grad_bias = call.gradient("grad_bias", args.grad_bias, args.parameters.bias);
  problem.batch_sums =
      call.scratch(problem.shape, problem.gating.terms() * gate_batches(problem.shape));
  return call.frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, mhc_gates_backward)(problem, queue); });
}

}  // namespace

RABBET_DEFINE_OPERATOR(sinkhorn, SinkhornArgs)
RABBET_DEFINE_OPERATOR(sinkhorn_backward, SinkhornBackwardArgs)
RABBET_DEFINE_OPERATOR(split_sinkhorn, SplitSinkhornArgs)
RABBET_DEFINE_OPERATOR(split_sinkhorn_backward, SplitSinkhornBackwardArgs)

}  // namespace rabbet::mhc
