// pre, post, post_pre and head, and their gradients: checks, staging and plans.
#include "ops/mhc/arguments.h"
#include "ops/mhc/layer/kernels.h"
#include "rabbet/mhc.h"

namespace rabbet::mhc {
namespace {

using namespace detail;

enum class Kind : uint8_t { kConnection, kHead };

/// The arguments of a call on streams shaped like `x`.
class Layer : public MhcArguments {
 public:
  Layer(const char* name, const TensorView& x, const Context* ctx)
      : MhcArguments(name, "x", x, ctx), x_(x) {
    const int64_t n = last_size(x.shape, 1);
    if (x.ndim() < 2 || n < 1 || n > kMaxStreams) {
      throw ValueError(op, "x has shape ", x.shape, "; expected (..., n, C) with n from 1 to ",
                       kMaxStreams, ".");
    }
    shape = {x.dtype, count_tokens(x.shape, 2), static_cast<int>(n), last_size(x.shape)};
  }

  /// The dtype and shape of one kind of array.
  struct Form {
    DType dtype;
    Dims shape;
    bool aligned = false;  ///< A GPU reads the streams in whole pieces, whatever their width.
  };
  [[nodiscard]] Form streams() const { return {x_.dtype, x_.shape, frame.caps().cuda}; }
  [[nodiscard]] Form stream() const {
    return {x_.dtype, with_ending(x_.shape, 2, {shape.width}), frame.caps().cuda};
  }
  [[nodiscard]] Form sums(std::initializer_list<int64_t> sizes) const {
    return {shape.sum_dtype(), with_ending(x_.shape, 2, sizes)};
  }
  [[nodiscard]] Form gate() const { return sums({shape.n}); }
  [[nodiscard]] Form matrix() const { return sums({shape.n, shape.n}); }

  void* read(const char* name, const TensorView& view, const Form& form) {
    return input(name, view, form.dtype, form.shape, form.aligned);
  }
  void* write(const char* name, const TensorView& view, const Form& form) {
    return output(name, view, form.dtype, form.shape, form.aligned);
  }

  /// Stages the four inputs of post, and leaves the update's `out` for the caller to set.
  MhcUpdate read_update(const Update& update) {
    return {read("f", update.f, stream()), read("x", update.x, streams()),
            read("post", update.post, gate()), read("mix", update.mix, matrix()), nullptr};
  }

  template <class Problem>
  Problem read_parameters(const Parameters& parameters, Kind kind) {
    const bool head = kind == Kind::kHead;
    const int rows = head ? shape.n : mix_rows(shape.n);
    Problem problem{};
    problem.weight = parameter("weight", parameters.weight, x_.dtype, {rows, shape.length()});
    problem.gates.shape = shape;
    problem.gates.gating = {shape.n,
                            rows,
                            parameter("bias", parameters.bias, x_.dtype, {rows}),
                            parameter("scale", parameters.scale, x_.dtype, {head ? 1 : 3}),
                            head ? 1 : rounds(parameters.iters),
                            offset("eps", parameters.eps),
                            offset("norm_eps", parameters.norm_eps)};

    return problem;
  }

  void write_reading(MhcPreProblem& problem, const Reading& out) {
    problem.u = write("u", out.u, stream());
    problem.gates.post = write("post", out.post, gate());
    problem.gates.mix = write("mix", out.mix, matrix());
  }

  void read_grads(MhcPreBackwardProblem& problem, const Reading& grad) {
    problem.grad_u = read("grad_u", grad.u, stream());
    problem.gates.grad_post = read("grad_post", grad.post, gate());
    problem.gates.grad_mix = read("grad_mix", grad.mix, matrix());
  }

  void read_saved(GatesBackwardProblem& gates, const TensorView& saved) {
    gates.from_saved = true;
    gates.mixes = {read("saved", saved, sums({gates.gating.rows + 1})), shape.sum_dtype()};
  }

  MhcPostBackwardProblem write_grads(const MhcUpdate& update, const Update& grad) {
    return {.shape = shape,
            .f = update.f,
            .x = update.x,
            .post = update.post,
            .mix = update.mix,
            .grad_out = nullptr,
            .grad_f = write("grad_f", grad.f, stream()),
            .grad_x = write("grad_x", grad.x, streams()),
            .grad_post = write("grad_post", grad.post, gate()),
            .grad_mix = write("grad_mix", grad.mix, matrix())};
  }

  /// Stages the parameters' gradients, plans the problem and takes its scratch. Call it last.
  void write_grads(MhcPreBackwardProblem& problem, const ParameterGrads& grad,
                   const Parameters& of) {
    GatesBackwardProblem& gates = problem.gates;
    problem.grad_weight = gradient("grad_weight", grad.weight, of.weight);
    gates.grad_bias = gradient("grad_bias", grad.bias, of.bias);
    gates.grad_scale = gradient("grad_scale", grad.scale, of.scale);
    gates.grad_pre = scratch(shape, shape.tokens * shape.n);
    gates.out = {scratch(shape, shape.tokens * slopes_for(shape.n).size), shape.sum_dtype()};
    gates.batch_sums = scratch(shape, gates.gating.terms() * gate_batches(shape));
    problem.plan = plan_mhc_backward(shape, gates.gating.rows, frame.caps());
    problem.group_sums = problem.grad_weight;
    if (problem.plan.groups > 1) {
      problem.group_sums = {scratch(shape, problem.plan.groups * of.weight.numel()),
                            shape.sum_dtype()};
    }
  }

  size_t finish(MhcPreProblem& problem, const std::optional<TensorView>& saved) {
    GatesProblem& gates = problem.gates;
    const int pitch = gates.gating.rows + 1;
    if (saved) gates.saved = write("saved", *saved, sums({pitch}));
    problem.plan = plan_mhc_forward(shape, problem.updates, frame.caps());
    if (frame.caps().cuda) {
      gates.from_shares = true;
      gates.slices = problem.plan.slices;
      gates.mixes = {scratch(shape, gates.slices * shape.tokens * pitch), shape.sum_dtype()};
    }
    if (const MhcForwardPlan& plan = problem.plan; plan.exchanges) {
      problem.exchange = frame.take<uint32_t>(plan.exchange_words);
      problem.first_left = frame.take<int64_t>(plan.slices * plan.groups * plan.warps);
    }
    gates.pre = scratch(shape, shape.tokens * shape.n);
    return frame.run(
        [&](const Queue& queue) { RABBET_KERNEL(queue.caps, mhc_pre)(problem, queue); });
  }

  [[nodiscard]] size_t finish(const MhcPreBackwardProblem& problem) const {
    return frame.run(
        [&](const Queue& queue) { RABBET_KERNEL(queue.caps, mhc_pre_backward)(problem, queue); });
  }

  MhcShape shape{};

 private:
  const TensorView& x_;
};

size_t size_or_run(const PreArgs& args, const Context* ctx) {
  Layer layer("rabbet.mhc.pre", args.x, ctx);
  auto problem = layer.read_parameters<MhcPreProblem>(args.parameters, Kind::kConnection);
  problem.x = layer.read("x", args.x, layer.streams());
  layer.write_reading(problem, args.out);
  return layer.finish(problem, args.saved);
}

size_t size_or_run(const HeadArgs& args, const Context* ctx) {
  Layer layer("rabbet.mhc.head", args.x, ctx);
  auto problem = layer.read_parameters<MhcPreProblem>(args.parameters, Kind::kHead);
  problem.x = layer.read("x", args.x, layer.streams());
  problem.u = layer.write("out", args.out, layer.stream());
  return layer.finish(problem, args.saved);
}

size_t size_or_run(const PostArgs& args, const Context* ctx) {
  Layer layer("rabbet.mhc.post", args.update.x, ctx);
  MhcUpdate update = layer.read_update(args.update);
  update.out = layer.write("out", args.out, layer.streams());
  return layer.frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, mhc_post)(layer.shape, update, queue); });
}

size_t size_or_run(const PostPreArgs& args, const Context* ctx) {
  Layer layer("rabbet.mhc.post_pre", args.update.x, ctx);
  auto problem = layer.read_parameters<MhcPreProblem>(args.parameters, Kind::kConnection);
  problem.updates = true;
  problem.update = layer.read_update(args.update);
  problem.x = problem.update.out = layer.write("new_x", args.new_x, layer.streams());
  layer.write_reading(problem, args.out);
  return layer.finish(problem, args.saved);
}

size_t size_or_run(const PreBackwardArgs& args, const Context* ctx) {
  Layer layer("rabbet.mhc.pre_backward", args.x, ctx);
  auto problem = layer.read_parameters<MhcPreBackwardProblem>(args.parameters, Kind::kConnection);
  problem.x = layer.read("x", args.x, layer.streams());
  layer.read_saved(problem.gates, args.saved);
  layer.read_grads(problem, args.grad_out);
  if (args.other_grad_x) {
    problem.addend = layer.read("other_grad_x", *args.other_grad_x, layer.streams());
  }
  problem.grad_x = layer.write("grad_x", args.grad_x, layer.streams());
  layer.write_grads(problem, args.grad_parameters, args.parameters);
  return layer.finish(problem);
}

size_t size_or_run(const HeadBackwardArgs& args, const Context* ctx) {
  Layer layer("rabbet.mhc.head_backward", args.x, ctx);
  auto problem = layer.read_parameters<MhcPreBackwardProblem>(args.parameters, Kind::kHead);
  problem.x = layer.read("x", args.x, layer.streams());
  layer.read_saved(problem.gates, args.saved);
  problem.grad_u = layer.read("grad_out", args.grad_out, layer.stream());
  problem.grad_x = layer.write("grad_x", args.grad_x, layer.streams());
  layer.write_grads(problem, args.grad_parameters, args.parameters);
  return layer.finish(problem);
}

size_t size_or_run(const PostBackwardArgs& args, const Context* ctx) {
  Layer layer("rabbet.mhc.post_backward", args.update.x, ctx);
  const MhcUpdate update = layer.read_update(args.update);
  const void* grad_out = layer.read("grad_out", args.grad_out, layer.streams());
  MhcPostBackwardProblem problem = layer.write_grads(update, args.grad_update);
  problem.grad_out = grad_out;
  return layer.frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, mhc_post_backward)(problem, queue); });
}

size_t size_or_run(const PostPreBackwardArgs& args, const Context* ctx) {
  Layer layer("rabbet.mhc.post_pre_backward", args.update.x, ctx);
  auto of_pre = layer.read_parameters<MhcPreBackwardProblem>(args.parameters, Kind::kConnection);
  const MhcUpdate update = layer.read_update(args.update);
  of_pre.x = layer.read("new_x", args.new_x, layer.streams());
  of_pre.addend = layer.read("grad_new_x", args.grad_new_x, layer.streams());
  layer.read_saved(of_pre.gates, args.saved);
  layer.read_grads(of_pre, args.grad_out);
  MhcPostBackwardProblem of_post = layer.write_grads(update, args.grad_update);
  // The gradient of the new streams waits in that of the old, which then replaces it in place.
  of_post.grad_out = of_pre.grad_x = of_post.grad_x;
  layer.write_grads(of_pre, args.grad_parameters, args.parameters);
  return layer.frame.run([&](const Queue& queue) {
    RABBET_KERNEL(queue.caps, mhc_pre_backward)(of_pre, queue);
    RABBET_KERNEL(queue.caps, mhc_post_backward)(of_post, queue);
  });
}

}  // namespace

RABBET_DEFINE_OPERATOR(pre, PreArgs)
RABBET_DEFINE_OPERATOR(pre_backward, PreBackwardArgs)
RABBET_DEFINE_OPERATOR(post, PostArgs)
RABBET_DEFINE_OPERATOR(post_backward, PostBackwardArgs)
RABBET_DEFINE_OPERATOR(post_pre, PostPreArgs)
RABBET_DEFINE_OPERATOR(post_pre_backward, PostPreBackwardArgs)
RABBET_DEFINE_OPERATOR(head, HeadArgs)
RABBET_DEFINE_OPERATOR(head_backward, HeadBackwardArgs)

}  // namespace rabbet::mhc
