#include "ops/sparse/bind.h"

#include "rabbet/sparse_algebra.h"

namespace rabbet::python {
namespace {

constexpr const char* kAdd = "rabbet.sparse.BsrMatrix.__add__";
constexpr const char* kProduct = "rabbet.sparse.BsrMatrix.__matmul__";

TensorView values_of(const sparse::BsrView& matrix) { return matrix.values.value_or(TensorView()); }

/// Returns (offsets, columns, values, source_offsets, sources).
nb::object add(Any a, Any b, Any subtracts) {
  Call call(kAdd);
  sparse::AddArgs args{read_matrix(call, a), read_matrix(call, b), {}, is_truthy(subtracts)};
  const int64_t n = args.a.columns.shape[0] + args.b.columns.shape[0];
  args.out.grid = args.a.grid;
  describe_structure(call, args.out, n);
  describe_if(true, call, args.out.values, blocks_like(values_of(args.a), n),
              values_of(args.a).dtype);
  describe_map_if(true, call, args.map, n);
  return call.run(args, sparse::add_workspace, sparse::add);
}

nb::object add_values(Any a, Any b, Any subtracts) {
  Call call(kAdd);
  sparse::AddValuesArgs args{
      read_matrix(call, a), call.input("values", b), {}, is_truthy(subtracts)};
  // Any of the three arrays may have been cut to the blocks that there are.
  const int64_t room = detail::smaller(args.a.columns.shape[0], args.b.shape[0]);
  args.a.columns.shape[0] = args.b.shape[0] = room;
  if (args.a.values) args.a.values->shape[0] = room;
  call.result(args.out, values_of(args.a).shape, values_of(args.a).dtype);
  return call.run(args, sparse::add_values_workspace, sparse::add_values);
}

nb::object scale(Any matrix, Any alpha, Any divides) {
  Call call("rabbet.sparse.BsrMatrix.__mul__");
  sparse::ScaleArgs args{read_matrix(call, matrix), {}, {}, is_truthy(divides)};
  if (is_array(alpha)) {
    args.alpha = call.input("alpha", alpha);
  } else if (PyLong_Check(alpha.ptr())) {
    args.alpha = call.integer("alpha", alpha);
  } else {
    args.alpha = call.real("alpha", alpha);
  }
  call.result(args.out, values_of(args.matrix).shape, values_of(args.matrix).dtype);
  return call.run(args, sparse::scale_workspace, sparse::scale);
}

/// Returns (offsets, the number of blocks).
nb::object count_product(Any a, Any b) {
  Call call(kProduct);
  sparse::CountProductArgs args{read_matrix(call, a), read_matrix(call, b), {}};
  call.result(args.offsets, {args.a.grid.rows + 1}, DType::kInt32);
  int64_t count = 0;
  const nb::object offsets =
      run_keeping<sparse::count_product_workspace, sparse::count_product>(call, args, count);
  return nb::make_tuple(offsets, count);
}

/// Returns (columns, values).
nb::object product(Any a, Any b, Any offsets, Any count) {
  Call call(kProduct);
  sparse::ProductArgs args{read_matrix(call, a), read_matrix(call, b), {}};
  const int64_t room = call.integer("count", count);
  args.out.grid = {args.a.grid.rows, args.b.grid.cols};
  call.read_own("offsets", offsets, args.out.offsets);
  call.result(args.out.columns, {room}, DType::kInt32);
  describe_if(true, call, args.out.values,
              {room, values_of(args.a).shape[1], values_of(args.b).shape[2]},
              values_of(args.a).dtype);
  return call.run(args, sparse::product_workspace, sparse::product);
}

/// Returns (grad_a, grad_b).
nb::object product_backward(Any grad_out, Any a, Any b, Any for_a, Any for_b) {
  Call call("rabbet.sparse.product_backward");
  sparse::ProductBackwardArgs args{};
  args.grad_out = read_matrix(call, grad_out);
  args.a = read_matrix(call, a);
  args.b = read_matrix(call, b);
  describe_values_gradient(for_a, call, a, args.grad_a);
  describe_values_gradient(for_b, call, b, args.grad_b);
  return call.run(args, sparse::product_backward_workspace, sparse::product_backward);
}

}  // namespace

void bind_sparse_arithmetic(nb::module_& module) {
  define(module, "sparse_add", add);
  define(module, "sparse_add_values", add_values);
  define(module, "sparse_scale", scale);
  define(module, "sparse_count_product", count_product);
  define(module, "sparse_product", product);
  define(module, "sparse_product_backward", product_backward);
}

}  // namespace rabbet::python
