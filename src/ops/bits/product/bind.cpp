#include "python/call.h"
#include "rabbet/bits.h"
#include "rabbet/detail/arithmetic.h"

namespace rabbet::python {
namespace {

using detail::last_size;
using detail::with_last;

bits::BitOrder bit_order(const Call& call, Any given) {
  if (nb::isinstance<nb::str>(given)) {
    if (PyUnicode_CompareWithASCIIString(given.ptr(), "big") == 0) return bits::BitOrder::kBig;
    if (PyUnicode_CompareWithASCIIString(given.ptr(), "little") == 0)
      return bits::BitOrder::kLittle;
  }
  throw ValueError(call.op(), "bitorder is ", nb::repr(given).c_str(),
                   "; expected 'big' or 'little'.");
}

nb::object pack(Any x, Any zero, Any bitorder) {
  Call call("rabbet.bits.pack");
  bits::PackArgs args{
      call.input("x", x), {}, call.integer("zero", zero), bit_order(call, bitorder)};
  call.result(args.out, with_last(args.x.shape, detail::ceil_div(last_size(args.x.shape), 8)),
              DType::kUInt8);
  return call.run(args, bits::pack_workspace, bits::pack);
}

nb::object unpack(Any packed, Any k, Any dtype, Any bitorder) {
  Call call("rabbet.bits.unpack");
  bits::UnpackArgs args{call.input("packed", packed), {}, bit_order(call, bitorder)};
  const int64_t length = call.integer("k", k);
  const int64_t most = 8 * last_size(args.packed.shape);
  // The operator reads k off the result's shape, so that shape must be one that can exist.
  detail::Checker(call.op(), "packed", args.packed)
      .range("k", length, detail::larger(most - 7, 0), most);
  call.result(args.out, with_last(args.packed.shape, length),
              call.dtype("dtype", dtype, detail::kSignedIntegers | detail::kFloats));
  return call.run(args, bits::unpack_workspace, bits::unpack);
}

nb::object matmul(Any a, Any b, Any zero) {
  Call call("rabbet.bits.matmul");
  bits::MatmulArgs args{call.input("a", a), call.input("b", b), {}, call.integer("zero", zero)};
  call.result(args.out, with_last(args.a.shape, last_size(args.b.shape)), args.a.dtype);
  return call.run(args, bits::matmul_workspace, bits::matmul);
}

nb::object matmul_packed(Any a, Any b, Any k, Any out_dtype, Any scale, Any bias, Any threshold,
                         Any flip, Any out) {
  Call call("rabbet.bits.matmul_packed");
  bits::MatmulPackedArgs args{call.input("a", a),
                              call.input("b", b),
                              call.integer("k", k),
                              {},
                              call.optional_input("scale", scale),
                              call.optional_input("bias", bias),
                              call.optional_input("threshold", threshold),
                              call.optional_input("flip", flip)};
  const int64_t n = last_size(args.b.shape, 1);
  constexpr auto kNumbers = detail::kFloats | DType::kInt16 | DType::kInt32;
  const DType dtype =
      call.dtype("out_dtype", out_dtype, args.threshold ? kNumbers | DType::kUInt8 : kNumbers);
  if (args.threshold) {
    // int32 is the default, which a caller need not override; a scale or bias gets its own error.
    if (dtype != DType::kInt32 && dtype != DType::kUInt8 && !args.scale && !args.bias) {
      throw ValueError(call.op(), "out_dtype is ", dtype,
                       ", but with threshold the result is bits; expected uint8 or the default.");
    }
    call.result(args.out, with_last(args.a.shape, detail::ceil_div(n, 8)), DType::kUInt8, out);
  } else {
    call.result(args.out, with_last(args.a.shape, n), dtype, out);
  }
  return call.run(args, bits::matmul_packed_workspace, bits::matmul_packed);
}

nb::object hamming(Any a, Any b) {
  Call call("rabbet.bits.hamming");
  bits::HammingArgs args{call.input("a", a), call.input("b", b), {}};
  call.result(args.out, with_last(args.a.shape, last_size(args.b.shape, 1)), DType::kInt32);
  return call.run(args, bits::hamming_workspace, bits::hamming);
}

}  // namespace

void bind_bits(nb::module_& module) {
  define(module, "pack", pack);
  define(module, "unpack", unpack);
  define(module, "matmul", matmul);
  define(module, "matmul_packed", matmul_packed);
  define(module, "hamming", hamming);
}

}  // namespace rabbet::python
