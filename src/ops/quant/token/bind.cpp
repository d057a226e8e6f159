#include "ops/quant/bind.h"

#include "ops/quant/token/token.h"

namespace rabbet::python {
namespace {

void read_layers(Call& call, std::vector<detail::TokenLayer>& layers, const nb::tuple& weights,
                 const nb::tuple& scales, const nb::tuple& biases) {
  if (scales.size() != weights.size() || (!biases.empty() && biases.size() != weights.size())) {
    throw ValueError(call.op(), "there are ", weights.size(), " weights, ", scales.size(),
                     " scales and ", biases.size(), " biases; expected as many, or no biases.");
  }
  layers.resize(weights.size());
  for (int64_t i = 0; i < std::ssize(layers); ++i) {
    call.read_input({"weights", i}, weights[i], layers[i].weight);
    call.read_input({"scales", i}, scales[i], layers[i].scale);
    if (!biases.empty()) layers[i].bias = call.input({"biases", i}, biases[i]);
  }
}

nb::object project_token(Any x, Any weights, Any scales, Any biases, Any has_block_scales, Any gain,
                         Any eps, Any activation, Any residual) {
  Call call(detail::kProjectToken);
  detail::ProjectTokenArgs args;
  call.read_input("x", x, args.x);
  read_layers(call, args.layers, call.hold_list("weights", weights),
              call.hold_list("scales", scales), call.hold_list("biases", biases));
  args.has_block_scales = is_truthy(has_block_scales);
  args.gain = call.optional_input("gain", gain);
  args.eps = static_cast<float>(call.real("eps", eps));
  if (!activation.is_none()) args.activation = read_activation(call, activation);
  args.residual = call.optional_input("residual", residual);
  call.result(args.out, detail::with_last(args.x.shape, detail::token_outputs(args)), args.x.dtype);
  return call.run(args, detail::project_token_workspace, detail::project_token);
}

}  // namespace

void bind_token(nb::module_& module) { define(module, "project_token", project_token); }

}  // namespace rabbet::python
