#include "python/call.h"
#include "rabbet/quant.h"

namespace rabbet::python {
namespace {

using detail::kQuantized;
using detail::last_size;
using detail::with_last;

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
  const DType dtype =
      call.dtype("out_dtype", out_dtype,
                 detail::DTypeSet(DType::kFloat16) | DType::kBFloat16 | DType::kFloat32);
  call.result(args.out, with_last(args.a.shape, last_size(args.b.shape)), dtype, out);
  return call.run(args, quant::scaled_mm_workspace, quant::scaled_mm);
}

nb::object int_mm(Any a, Any b, Any out) {
  Call call("rabbet.quant.int_mm");
  quant::IntMmArgs args{call.input("a", a), call.input("b", b), {}};
  call.result(args.out, with_last(args.a.shape, last_size(args.b.shape)), DType::kInt32, out);
  return call.run(args, quant::int_mm_workspace, quant::int_mm);
}

nb::object quantize(Any x, Any symmetric, Any dtype) {
  Call call("rabbet.quant.quantize");
  quant::QuantizeArgs args;
  call.read_input("x", x, args.x);
  call.result(args.q, args.x.shape, call.dtype("dtype", dtype, kQuantized));
  call.result(args.scale, with_last(args.x.shape, 1), DType::kFloat32);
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

}  // namespace

void bind_quant(nb::module_& module) {
  define(module, "scaled_mm", scaled_mm);
  define(module, "int_mm", int_mm);
  define(module, "quantize", quantize);
  define(module, "quantize_static", quantize_static);
}

}  // namespace rabbet::python
