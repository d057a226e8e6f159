#include "ops/sparse/bind.h"

namespace rabbet::python {
namespace {

sparse::Grid read_grid(const Call& call, Any grid) {
  if (PySequence_Check(grid.ptr()) == 0 || nb::len(grid) != 2) {
    throw ValueError(call.op(), "grid is ", nb::repr(grid).c_str(),
                     "; expected (block rows, block columns).");
  }
  const sparse::Grid sizes{call.integer({"grid", 0}, grid[0]), call.integer({"grid", 1}, grid[1])};
  // The offsets' shape follows from it, before the operator can check it.
  const detail::Checker check(call.op(), "grid", {});
  check.range("grid[0]", sizes.rows, 0, INT32_MAX);
  return sizes;
}

sparse::Triplets read_triplets(Call& call, Any rows, Any cols, Any count, Any mask) {
  sparse::Triplets triplets{call.input("rows", rows), call.input("cols", cols)};
  if (!count.is_none()) triplets.count = call.number_or_array<int64_t>("count", count);
  if (!mask.is_none()) triplets.mask = read_matrix(call, mask);
  return triplets;
}

void describe_map(Call& call, sparse::SummationMap& map, int64_t n) {
  call.result(map.source_offsets, {n + 1}, DType::kInt32);
  call.result(map.sources, {n}, DType::kInt32);
}

/// A plan crosses as the tuple (offsets, source_offsets, sources).
void read_plan(Call& call, Any plan, TensorView& offsets, sparse::SummationMap& map) {
  call.read_own("offsets", plan[0], offsets);
  call.read_own("source_offsets", plan[1], map.source_offsets);
  call.read_own("sources", plan[2], map.sources);
}

/// Returns (offsets, columns, values, source_offsets, sources, first_outside).
nb::object from_triplets(Any rows, Any cols, Any values, Any grid, Any count, Any prune_zeros,
                         Any mask, Any strict, Any with_map) {
  Call call("rabbet.sparse.from_triplets");
  sparse::FromTripletsArgs args{read_triplets(call, rows, cols, count, mask),
                                call.optional_input("values", values),
                                {read_grid(call, grid), {}, {}},
                                is_truthy(prune_zeros)};
  const int64_t n = args.triplets.rows.numel();
  describe_structure(call, args.out, n);
  const TensorView blocks = args.values.value_or(TensorView());
  describe_if(args.values.has_value(), call, args.out.values, blocks_like(blocks, n), blocks.dtype);
  describe_map_if(is_truthy(with_map), call, args.map, n);
  describe_if(is_truthy(strict), call, args.triplets.first_outside, {}, DType::kInt32);
  return call.run(args, sparse::from_triplets_workspace, sparse::from_triplets);
}

/// Returns (offsets, columns, source_offsets, sources, first_outside).
nb::object plan(Any rows, Any cols, Any grid, Any count, Any mask, Any strict) {
  Call call("rabbet.sparse.plan");
  sparse::PlanArgs args{
      read_triplets(call, rows, cols, count, mask), {read_grid(call, grid), {}, {}}, {}};
  const int64_t n = args.triplets.rows.numel();
  describe_structure(call, args.out, n);
  describe_map(call, args.map, n);
  describe_if(is_truthy(strict), call, args.triplets.first_outside, {}, DType::kInt32);
  return call.run(args, sparse::plan_workspace, sparse::plan);
}

/// Returns (offsets, columns, source_offsets, sources).
nb::object plan_elements(Any cells, Any nodes) {
  Call call("rabbet.sparse.plan_elements");
  sparse::PlanElementsArgs args;
  call.read_input("cells", cells, args.cells);
  const int64_t size = call.integer("nodes", nodes);
  detail::Checker(call.op(), "nodes", {}).range("nodes", size, 0, INT32_MAX);
  args.out.grid = {size, size};
  // Cut so that it cannot overflow; the operator refuses what was cut.
  const int64_t n = detail::smaller<int64_t>(args.cells.numel(), INT32_MAX) *
                    detail::smaller<int64_t>(detail::last_size(args.cells.shape), INT32_MAX);
  describe_structure(call, args.out, n);
  describe_map(call, args.map, n);
  return call.run(args, sparse::plan_elements_workspace, sparse::plan_elements);
}

nb::object assemble(Any values, Any plan, Any element_nodes, Any room, Any out) {
  Call call("rabbet.sparse.AssemblyPlan.assemble");
  sparse::AssembleArgs args;
  call.read_input("values", values, args.values);
  read_plan(call, plan, args.offsets, args.map);
  args.element_nodes = call.integer("element_nodes", element_nodes);
  const Dims& shape = args.values.shape;
  const int64_t k = args.element_nodes;
  const bool scalars = k > 0 && shape == Dims{args.map.sources.numel() / k / k, k, k};
  call.result(args.out,
              blocks_like(scalars ? TensorView() : args.values, call.integer("room", room)),
              args.values.dtype, out);
  return call.run(args, sparse::assemble_workspace, sparse::assemble);
}

nb::object assemble_backward(Any grad_out, Any plan) {
  Call call("rabbet.sparse.assemble_backward");
  sparse::AssembleBackwardArgs args;
  call.read_input("grad_out", grad_out, args.grad_out);
  read_plan(call, plan, args.offsets, args.map);
  call.result(args.grad_values, blocks_like(args.grad_out, args.map.sources.numel()),
              args.grad_out.dtype);
  return call.run(args, sparse::assemble_backward_workspace, sparse::assemble_backward);
}

/// Returns (offsets, columns, values, source).
nb::object transpose(Any matrix, Any return_source) {
  Call call("rabbet.sparse.BsrMatrix.transpose");
  sparse::TransposeArgs args{read_matrix(call, matrix), {}};
  args.out.grid = {args.matrix.grid.cols, args.matrix.grid.rows};
  describe_structure(call, args.out, args.matrix.columns.shape[0]);
  const std::optional<TensorView>& values = args.matrix.values;
  values ? call.result(args.out.values.emplace(), values->transposed().shape, values->dtype)
         : call.no_result();
  describe_if(is_truthy(return_source), call, args.source, args.out.columns.shape, DType::kInt32);
  return call.run(args, sparse::transpose_workspace, sparse::transpose);
}

nb::object transpose_backward(Any grad_out, Any offsets, Any source, Any room) {
  Call call("rabbet.sparse.transpose_backward");
  sparse::TransposeBackwardArgs args;
  call.read_input("grad_out", grad_out, args.grad_out);
  call.read_own("offsets", offsets, args.offsets);
  call.read_own("source", source, args.source);
  call.result(args.grad_values, blocks_like(args.grad_out.transposed(), call.integer("room", room)),
              args.grad_out.dtype);
  return call.run(args, sparse::transpose_backward_workspace, sparse::transpose_backward);
}

/// In scalars. A structure alone, which the operators refuse, has blocks of 1 x 1.
Dims dense_shape(const sparse::BsrView& matrix) {
  const Dims blocks = blocks_like(matrix.values.value_or(TensorView()), 0);
  return {matrix.grid.rows * blocks[1], matrix.grid.cols * blocks[2]};
}

nb::object multiply(Any matrix, Any x) {
  Call call("rabbet.sparse.BsrMatrix.__matmul__");
  sparse::MultiplyArgs args;
  args.x = call.input("x", x);
  args.matrix = read_matrix(call, matrix);
  Dims shape{dense_shape(args.matrix)[0]};
  if (args.x.ndim() == 2) shape.push_back(args.x.shape[1]);
  call.result(args.out, shape, args.x.dtype);
  return call.run(args, sparse::multiply_workspace, sparse::multiply);
}

/// Returns (grad_values, grad_x).
nb::object multiply_backward(Any grad_out, Any matrix, Any x, Any for_values, Any for_x) {
  Call call("rabbet.sparse.multiply_backward");
  sparse::MultiplyBackwardArgs args;
  call.read_input("grad_out", grad_out, args.grad_out);
  call.read_input("x", x, args.x);
  args.matrix = read_matrix(call, matrix);
  describe_values_gradient(for_values, call, matrix, args.grad_values);
  describe_if(is_truthy(for_x), call, args.grad_x, args.x.shape, args.x.dtype);
  return call.run(args, sparse::multiply_backward_workspace, sparse::multiply_backward);
}

nb::object diagonal_blocks(Any matrix) {
  Call call("rabbet.sparse.BsrMatrix.diagonal_blocks");
  sparse::DiagonalBlocksArgs args{read_matrix(call, matrix), {}};
  const TensorView values = args.matrix.values.value_or(TensorView());
  call.result(args.out, blocks_like(values, args.matrix.grid.rows), values.dtype);
  return call.run(args, sparse::diagonal_blocks_workspace, sparse::diagonal_blocks);
}

nb::object to_dense(Any matrix) {
  Call call("rabbet.sparse.BsrMatrix.to_dense");
  sparse::ToDenseArgs args{read_matrix(call, matrix), {}};
  call.result(args.out, dense_shape(args.matrix), args.matrix.values.value_or(TensorView()).dtype);
  return call.run(args, sparse::to_dense_workspace, sparse::to_dense);
}

}  // namespace

sparse::BsrView read_matrix(Call& call, Any matrix) {
  sparse::BsrView view{
      read_grid(call, matrix[0]), {}, {}, call.optional_input("values", matrix[3])};
  call.read_own("offsets", matrix[1], view.offsets);
  call.read_own("columns", matrix[2], view.columns);
  // One of the two may have been cut to the blocks that there are, and the other not yet.
  if (view.values) {
    view.columns.shape[0] = view.values->shape[0] =
        detail::smaller(view.columns.shape[0], view.values->shape[0]);
  }
  return view;
}

void describe_structure(Call& call, sparse::BsrView& out, int64_t room) {
  call.result(out.offsets, {out.grid.rows + 1}, DType::kInt32);
  call.result(out.columns, {room}, DType::kInt32);
}

Dims blocks_like(const TensorView& values, int64_t room) {
  if (values.ndim() < 3) return {room, 1, 1};
  return {room, detail::last_size(values.shape, 1), detail::last_size(values.shape)};
}

void describe_if(bool wanted, Call& call, std::optional<TensorView>& slot, const Dims& shape,
                 DType dtype) {
  wanted ? call.result(slot.emplace(), shape, dtype) : call.no_result();
}

void describe_map_if(bool wanted, Call& call, std::optional<sparse::SummationMap>& map, int64_t n) {
  if (wanted) return describe_map(call, map.emplace(), n);
  call.no_result();
  call.no_result();
}

void describe_values_gradient(Any wanted, Call& call, Any matrix,
                              std::optional<TensorView>& gradient) {
  const TensorView values = call.input("values", matrix[3]);
  describe_if(is_truthy(wanted), call, gradient, values.shape, values.dtype);
}

void bind_sparse(nb::module_& module) {
  define(module, "sparse_from_triplets", from_triplets);
  define(module, "sparse_plan", plan);
  define(module, "sparse_assemble", assemble);
  define(module, "sparse_transpose", transpose);
  define(module, "sparse_multiply", multiply);
  define(module, "sparse_to_dense", to_dense);
  define(module, "sparse_diagonal_blocks", diagonal_blocks);
  define(module, "sparse_plan_elements", plan_elements);
  define(module, "sparse_assemble_backward", assemble_backward);
  define(module, "sparse_transpose_backward", transpose_backward);
  define(module, "sparse_multiply_backward", multiply_backward);
  bind_sparse_arithmetic(module);
  bind_sparse_solve(module);
}

}  // namespace rabbet::python
