#include "ops/quant/bind.h"

#include "ops/quant/quantize/shape.h"

namespace rabbet::python {
namespace {

using detail::kBlockSide;
using detail::kQuantized;

quant::Block read_block(const Call& call, Any given) {
  if (given.is_none()) return quant::Block::kRow;
  const bool is_sequence = nb::isinstance<nb::tuple>(given) || nb::isinstance<nb::list>(given);
  if (is_sequence && nb::len(given) == 2 && call.integer({"block", 1}, given[1]) == kBlockSide) {
    const int64_t rows = call.integer({"block", 0}, given[0]);
    if (rows == 1) return quant::Block::k1x128;
    if (rows == kBlockSide) return quant::Block::k128x128;
  }
  throw ValueError(call.op(), "block is ", nb::repr(given).c_str(),
                   "; expected None, (1, 128) or, for quantize, (128, 128).");
}

/// Describes `q` and `scale`, the first two results, for values of this shape.
template <class Args>
void describe_results(Call& call, Args& args, const Dims& shape, Any dtype, Any block) {
  args.block = read_block(call, block);
  call.result(args.q, shape, call.dtype("dtype", dtype, kQuantized));
  call.result(args.scale, detail::scales_shape(shape, args.block), DType::kFloat32);
}

nb::object quantize(Any x, Any symmetric, Any dtype, Any block) {
  Call call("rabbet.quant.quantize");
  quant::QuantizeArgs args;
  call.read_input("x", x, args.x);
  describe_results(call, args, args.x.shape, dtype, block);
  if (!is_truthy(symmetric))
    call.result(args.zero_point.emplace(), args.scale.shape, DType::kInt32);
  return call.run(args, quant::quantize_workspace, quant::quantize);
}

nb::object quantize_static(Any x, Any scale, Any zero_point, Any dtype) {
  Call call("rabbet.quant.quantize");
  quant::QuantizeStaticArgs args;
  call.read_input("x", x, args.x);
  args.scale = call.number_or_array<float>("scale", scale);
  if (!zero_point.is_none())
    args.zero_point = call.number_or_array<int32_t>("zero_point", zero_point);
  call.result(args.q, args.x.shape, call.dtype("dtype", dtype, kQuantized));
  return call.run(args, quant::quantize_static_workspace, quant::quantize_static);
}

nb::object rms_norm_quantize(Any x, Any weight, Any eps, Any residual, Any dtype, Any block) {
  Call call("rabbet.quant.rms_norm_quantize");
  quant::RmsNormQuantizeArgs args;
  call.read_input("x", x, args.x);
  call.read_input("weight", weight, args.weight);
  args.eps = static_cast<float>(call.real("eps", eps));
  args.residual = call.optional_input("residual", residual);
  describe_results(call, args, args.x.shape, dtype, block);
  if (args.residual) {
    call.result(args.total.emplace(), args.x.shape, args.x.dtype);
  } else {
    call.no_result();
  }
  return call.run(args, quant::rms_norm_quantize_workspace, quant::rms_norm_quantize);
}

nb::object gated_quantize(Any gate, Any up, Any activation, Any dtype, Any block) {
  Call call("rabbet.quant.gated_quantize");
  quant::GatedQuantizeArgs args;
  call.read_input("gate", gate, args.gate);
  call.read_input("up", up, args.up);
  args.activation = read_activation(call, activation);
  describe_results(call, args, args.gate.shape, dtype, block);
  return call.run(args, quant::gated_quantize_workspace, quant::gated_quantize);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  define(module, "quantize", quantize);
  define(module, "quantize_static", quantize_static);
  define(module, "rms_norm_quantize", rms_norm_quantize);
  define(module, "gated_quantize", gated_quantize);
}

}  // namespace rabbet::python
