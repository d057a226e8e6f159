#include "ops/mhc/arguments.h"
#include "python/call.h"
#include "rabbet/mhc.h"

namespace rabbet::python {
namespace {

using detail::last_size;
using detail::with_ending;

DType sum_dtype(const TensorView& view) { return detail::sum_dtype_of(view.dtype); }

void result_like(Call& call, TensorView& slot, const TensorView& like) {
  call.result(slot, like.shape, like.dtype);
}

template <class Args>
void read_rounds(Call& call, Args& args, Any iters, Any eps, Any floor) {
  args.iters = call.integer("iters", iters);
  args.eps = call.real("eps", eps);
  args.floor = call.optional_real("floor", floor);
}

nb::object sinkhorn(Any logits, Any iters, Any eps, Any floor, Any out) {
  Call call("rabbet.mhc.sinkhorn");
  mhc::SinkhornArgs args;
  args.logits = call.input("logits", logits);
  read_rounds(call, args, iters, eps, floor);
  call.result(args.out, args.logits.shape, args.logits.dtype, out);
  return call.run(args, mhc::sinkhorn_workspace, mhc::sinkhorn);
}

nb::object sinkhorn_backward(Any grad_out, Any logits, Any iters, Any eps, Any floor) {
  Call call("rabbet.mhc.sinkhorn_backward");
  mhc::SinkhornBackwardArgs args;
  args.logits = call.input("logits", logits);
  args.grad_out = call.input("grad_out", grad_out);
  read_rounds(call, args, iters, eps, floor);
  result_like(call, args.grad_logits, args.logits);
  return call.run(args, mhc::sinkhorn_backward_workspace, mhc::sinkhorn_backward);
}

mhc::SplitParameters read_split(Call& call, Any scale, Any bias, Any n, Any iters, Any eps) {
  return {call.input("scale", scale), call.input("bias", bias), call.integer("n", n),
          call.integer("iters", iters), call.real("eps", eps)};
}

nb::object split_sinkhorn(Any mixes, Any scale, Any bias, Any n, Any iters, Any eps) {
  Call call("rabbet.mhc.split_sinkhorn");
  mhc::SplitSinkhornArgs args;
  args.mixes = call.input("mixes", mixes);
  args.parameters = read_split(call, scale, bias, n, iters, eps);
  const int64_t size = args.parameters.n;
  detail::Checker(call.op(), "mixes", args.mixes).range("n", size, 1, detail::kMaxStreams);
  call.result(args.pre, with_ending(args.mixes.shape, 1, {size}), sum_dtype(args.mixes));
  result_like(call, args.post, args.pre);
  call.result(args.mix, with_ending(args.mixes.shape, 1, {size, size}), args.pre.dtype);
  return call.run(args, mhc::split_sinkhorn_workspace, mhc::split_sinkhorn);
}

nb::object split_sinkhorn_backward(Any grad_pre, Any grad_post, Any grad_mix, Any mixes, Any scale,
                                   Any bias, Any n, Any iters, Any eps) {
  Call call("rabbet.mhc.split_sinkhorn_backward");
  mhc::SplitSinkhornBackwardArgs args;
  args.mixes = call.input("mixes", mixes);
  args.parameters = read_split(call, scale, bias, n, iters, eps);
  args.grad_pre = call.input("grad_pre", grad_pre);
  args.grad_post = call.input("grad_post", grad_post);
  args.grad_mix = call.input("grad_mix", grad_mix);
  result_like(call, args.grad_mixes, args.mixes);
  result_like(call, args.grad_scale, args.parameters.scale);
  result_like(call, args.grad_bias, args.parameters.bias);
  return call.run(args, mhc::split_sinkhorn_backward_workspace, mhc::split_sinkhorn_backward);
}

mhc::Parameters read_head(Call& call, Any weight, Any bias, Any scale, Any eps, Any norm_eps) {
  return {.weight = call.input("weight", weight),
          .bias = call.input("bias", bias),
          .scale = call.input("scale", scale),
          .eps = call.real("eps", eps),
          .norm_eps = call.real("norm_eps", norm_eps)};
}

mhc::Parameters read_connection(Call& call, Any weight, Any bias, Any scale, Any iters, Any eps,
                                Any norm_eps) {
  mhc::Parameters parameters = read_head(call, weight, bias, scale, eps, norm_eps);
  parameters.iters = call.integer("iters", iters);
  return parameters;
}

mhc::Update read_update(Call& call, Any f, Any x, Any post, Any mix) {
  return {call.input("f", f), call.input("x", x), call.input("post", post), call.input("mix", mix)};
}

mhc::Reading read_grads(Call& call, Any u, Any post, Any mix) {
  return {call.input("grad_u", u), call.input("grad_post", post), call.input("grad_mix", mix)};
}

void result_stream(Call& call, TensorView& slot, const TensorView& x) {
  call.result(slot, with_ending(x.shape, 2, {last_size(x.shape)}), x.dtype);
}

void result_reading(Call& call, mhc::Reading& out, const TensorView& x) {
  const int64_t n = last_size(x.shape, 1);
  result_stream(call, out.u, x);
  call.result(out.post, with_ending(x.shape, 2, {n}), sum_dtype(x));
  call.result(out.mix, with_ending(x.shape, 2, {n, n}), sum_dtype(x));
}

template <class Args>
void result_saved(Call& call, Args& args, const TensorView& x, Any saves) {
  if (!is_truthy(saves)) return;
  const int64_t rows = last_size(args.parameters.bias.shape);
  call.result(args.saved.emplace(), with_ending(x.shape, 2, {rows + 1}), sum_dtype(x));
}

void result_grads(Call& call, mhc::Update& grad, const mhc::Update& of) {
  result_like(call, grad.f, of.f);
  result_like(call, grad.x, of.x);
  result_like(call, grad.post, of.post);
  result_like(call, grad.mix, of.mix);
}

void result_grads(Call& call, mhc::ParameterGrads& grad, const mhc::Parameters& of) {
  result_like(call, grad.weight, of.weight);
  result_like(call, grad.bias, of.bias);
  result_like(call, grad.scale, of.scale);
}

nb::object pre(Any x, Any weight, Any bias, Any scale, Any iters, Any eps, Any norm_eps,
               Any saves) {
  Call call("rabbet.mhc.pre");
  mhc::PreArgs args;
  args.x = call.input("x", x);
  args.parameters = read_connection(call, weight, bias, scale, iters, eps, norm_eps);
  result_reading(call, args.out, args.x);
  result_saved(call, args, args.x, saves);
  return call.run(args, mhc::pre_workspace, mhc::pre);
}

nb::object pre_backward(Any grad_u, Any grad_post, Any grad_mix, Any saved, Any x, Any weight,
                        Any bias, Any scale, Any iters, Any eps, Any norm_eps, Any other_grad_x) {
  Call call("rabbet.mhc.pre_backward");
  mhc::PreBackwardArgs args;
  args.x = call.input("x", x);
  args.parameters = read_connection(call, weight, bias, scale, iters, eps, norm_eps);
  args.saved = call.input("saved", saved);
  args.grad_out = read_grads(call, grad_u, grad_post, grad_mix);
  args.other_grad_x = call.optional_input("other_grad_x", other_grad_x);
  result_like(call, args.grad_x, args.x);
  result_grads(call, args.grad_parameters, args.parameters);
  return call.run(args, mhc::pre_backward_workspace, mhc::pre_backward);
}

nb::object post(Any f, Any x, Any gate, Any mix) {
  Call call("rabbet.mhc.post");
  mhc::PostArgs args{read_update(call, f, x, gate, mix), {}};
  result_like(call, args.out, args.update.x);
  return call.run(args, mhc::post_workspace, mhc::post);
}

nb::object post_backward(Any grad_out, Any f, Any x, Any gate, Any mix) {
  Call call("rabbet.mhc.post_backward");
  mhc::PostBackwardArgs args{
      read_update(call, f, x, gate, mix), call.input("grad_out", grad_out), {}};
  result_grads(call, args.grad_update, args.update);
  return call.run(args, mhc::post_backward_workspace, mhc::post_backward);
}

nb::object post_pre(Any f, Any x, Any gate, Any mix, Any weight, Any bias, Any scale, Any iters,
                    Any eps, Any norm_eps, Any saves) {
  Call call("rabbet.mhc.post_pre");
  mhc::PostPreArgs args;
  args.update = read_update(call, f, x, gate, mix);
  args.parameters = read_connection(call, weight, bias, scale, iters, eps, norm_eps);
  result_like(call, args.new_x, args.update.x);
  result_reading(call, args.out, args.new_x);
  result_saved(call, args, args.new_x, saves);
  return call.run(args, mhc::post_pre_workspace, mhc::post_pre);
}

nb::object post_pre_backward(Any grad_new_x, Any grad_u, Any grad_post, Any grad_mix, Any new_x,
                             Any saved, Any f, Any x, Any gate, Any mix, Any weight, Any bias,
                             Any scale, Any iters, Any eps, Any norm_eps) {
  Call call("rabbet.mhc.post_pre_backward");
  mhc::PostPreBackwardArgs args;
  args.update = read_update(call, f, x, gate, mix);
  args.parameters = read_connection(call, weight, bias, scale, iters, eps, norm_eps);
  args.new_x = call.input("new_x", new_x);
  args.saved = call.input("saved", saved);
  args.grad_new_x = call.input("grad_new_x", grad_new_x);
  args.grad_out = read_grads(call, grad_u, grad_post, grad_mix);
  result_grads(call, args.grad_update, args.update);
  result_grads(call, args.grad_parameters, args.parameters);
  return call.run(args, mhc::post_pre_backward_workspace, mhc::post_pre_backward);
}

nb::object head(Any x, Any weight, Any bias, Any scale, Any eps, Any norm_eps, Any saves) {
  Call call("rabbet.mhc.head");
  mhc::HeadArgs args;
  args.x = call.input("x", x);
  args.parameters = read_head(call, weight, bias, scale, eps, norm_eps);
  result_stream(call, args.out, args.x);
  result_saved(call, args, args.x, saves);
  return call.run(args, mhc::head_workspace, mhc::head);
}

nb::object head_backward(Any grad_out, Any saved, Any x, Any weight, Any bias, Any scale, Any eps,
                         Any norm_eps) {
  Call call("rabbet.mhc.head_backward");
  mhc::HeadBackwardArgs args;
  args.x = call.input("x", x);
  args.parameters = read_head(call, weight, bias, scale, eps, norm_eps);
  args.saved = call.input("saved", saved);
  args.grad_out = call.input("grad_out", grad_out);
  result_like(call, args.grad_x, args.x);
  result_grads(call, args.grad_parameters, args.parameters);
  return call.run(args, mhc::head_backward_workspace, mhc::head_backward);
}

}  // namespace

void bind_mhc(nb::module_& module) {
  define(module, "sinkhorn", sinkhorn);
  define(module, "sinkhorn_backward", sinkhorn_backward);
  define(module, "split_sinkhorn", split_sinkhorn);
  define(module, "split_sinkhorn_backward", split_sinkhorn_backward);
  define(module, "mhc_pre", pre);
  define(module, "mhc_pre_backward", pre_backward);
  define(module, "mhc_post", post);
  define(module, "mhc_post_backward", post_backward);
  define(module, "mhc_post_pre", post_pre);
  define(module, "mhc_post_pre_backward", post_pre_backward);
  define(module, "mhc_head", head);
  define(module, "mhc_head_backward", head_backward);
}

}  // namespace rabbet::python
