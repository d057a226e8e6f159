// What the bindings of the sparse family share.
//
// A matrix crosses as the tuple (grid, offsets, columns, values), where values may be None.
// A result that is absent or not asked for is None too.
#pragma once

#include "python/call.h"
#include "rabbet/detail/arithmetic.h"
#include "rabbet/sparse.h"

namespace rabbet::python {

sparse::BsrView read_matrix(Call& call, Any matrix);

void describe_structure(Call& call, sparse::BsrView& out, int64_t room);
Dims blocks_like(const TensorView& values, int64_t room);

/// A result that the caller may not want, and that is None then.
void describe_if(bool wanted, Call& call, std::optional<TensorView>& slot, const Dims& shape,
                 DType dtype);
/// The same for the two arrays of a map.
void describe_map_if(bool wanted, Call& call, std::optional<sparse::SummationMap>& map, int64_t n);

/// Describes the gradient of an array of blocks whose room may be more than `read_matrix` left it.
void describe_values_gradient(Any wanted, Call& call, Any matrix,
                              std::optional<TensorView>& gradient);

/// Call::run for a function that also returns something, which goes in `result`.
template <auto workspace, auto function, class Args, class Result>
nb::object run_keeping(Call& call, const Args& args, Result& result) {
  using Bound = std::pair<const Args*, Result*>;
  return call.run<Bound>(
      {&args, &result}, [](const Bound& bound) { return workspace(*bound.first); },
      [](const Bound& bound, const Context& ctx) { *bound.second = function(*bound.first, ctx); });
}

void bind_sparse_arithmetic(nb::module_& module);
void bind_sparse_solve(nb::module_& module);

}  // namespace rabbet::python
