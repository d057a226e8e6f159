#include "ops/quant/bind.h"

namespace rabbet::python {
namespace {

using detail::last_size;
using detail::with_last;

constexpr auto kScaledOutputs =
    detail::DTypeSet(DType::kFloat16) | DType::kBFloat16 | DType::kFloat32;

nb::object scaled_mm(Any a, Any b, Any scale_a, Any scale_b, Any out_dtype, Any bias,
                     Any zero_point, Any b_colsum, Any out) {
  Call call("rabbet.quant.scaled_mm");
  quant::ScaledMmArgs args;
  call.read_input("a", a, args.a);
  call.read_input("b", b, args.b);
  args.scale_a = call.number_or_array<float>("scale_a", scale_a);
  args.scale_b = call.number_or_array<float>("scale_b", scale_b);
  args.bias = call.optional_input("bias", bias);
  if (!zero_point.is_none())
    args.zero_point = call.number_or_array<int32_t>("zero_point", zero_point);
  args.b_colsum = call.optional_input("b_colsum", b_colsum);
  const DType dtype = call.dtype("out_dtype", out_dtype, kScaledOutputs);
  call.result(args.out, with_last(args.a.shape, last_size(args.b.shape)), dtype, out);
  return call.run(args, quant::scaled_mm_workspace, quant::scaled_mm);
}

nb::object grouped_scaled_mm(Any a, Any b, Any scale_a, Any scale_b, Any offsets, Any out_dtype,
                             Any bias, Any out) {
  Call call("rabbet.quant.grouped_scaled_mm");
  quant::GroupedScaledMmArgs args;
  call.read_input("a", a, args.a);
  call.read_input("b", b, args.b);
  call.read_input("scale_a", scale_a, args.scale_a);
  call.read_input("scale_b", scale_b, args.scale_b);
  call.read_input("offsets", offsets, args.offsets);
  args.bias = call.optional_input("bias", bias);
  const DType dtype = call.dtype("out_dtype", out_dtype, kScaledOutputs);
  call.result(args.out, with_last(args.a.shape, last_size(args.b.shape)), dtype, out);
  return call.run(args, quant::grouped_scaled_mm_workspace, quant::grouped_scaled_mm);
}

nb::object int_mm(Any a, Any b, Any out) {
  Call call("rabbet.quant.int_mm");
  quant::IntMmArgs args{call.input("a", a), call.input("b", b), {}};
  call.result(args.out, with_last(args.a.shape, last_size(args.b.shape)), DType::kInt32, out);
  return call.run(args, quant::int_mm_workspace, quant::int_mm);
}

}  // namespace

quant::Activation read_activation(const Call& call, Any given) {
  const auto is = [&](const char* name) {
    return nb::isinstance<nb::str>(given) &&
           PyUnicode_CompareWithASCIIString(given.ptr(), name) == 0;
  };
  if (is("silu")) return quant::Activation::kSilu;
  if (is("gelu")) return quant::Activation::kGelu;
  if (is("gelu_tanh")) return quant::Activation::kGeluTanh;
  throw ValueError(call.op(), "activation is ", nb::repr(given).c_str(),
                   "; expected 'silu', 'gelu' or 'gelu_tanh'.");
}

void bind_quant(nb::module_& module) {
  define(module, "scaled_mm", scaled_mm);
  define(module, "grouped_scaled_mm", grouped_scaled_mm);
  define(module, "int_mm", int_mm);
  bind_quantize(module);
  bind_token(module);
}

}  // namespace rabbet::python
