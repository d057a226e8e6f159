#include "python/call.h"
#include "rabbet/search.h"

namespace rabbet::python {
namespace {

/// The shape of both results. k is checked here too, since it must be a size that can exist.
Dims result_shape(const Call& call, const TensorView& queries, int64_t k, int64_t most) {
  detail::Checker(call.op(), "queries", queries).range("k", k, 1, most);
  return detail::with_last(queries.shape, k);
}

nb::object search(Any queries, Any codes, Any k, Any mask) {
  Call call("rabbet.bits.search");
  bits::SearchArgs args{
      call.input("queries", queries),   call.input("codes", codes), call.integer("k", k), {}, {},
      call.optional_input("mask", mask)};
  const Dims shape = result_shape(call, args.queries, args.k, bits::kMaxNeighbors);
  call.result(args.distances, shape, DType::kInt32);
  call.result(args.ids, shape, DType::kInt64);
  return call.run(args, bits::search_workspace, bits::search);
}

nb::object rescore(Any queries, Any vectors, Any ids, Any k) {
  Call call("rabbet.bits.rescore");
  bits::RescoreArgs args{call.input("queries", queries),
                         call.input("vectors", vectors),
                         call.input("ids", ids),
                         call.integer("k", k),
                         {},
                         {}};
  const Dims shape = result_shape(call, args.queries, args.k, INT32_MAX);
  call.result(args.scores, shape, DType::kFloat32);
  call.result(args.ids, shape, DType::kInt64);
  return call.run(args, bits::rescore_workspace, bits::rescore);
}

}  // namespace

void bind_search(nb::module_& module) {
  define(module, "search", search);
  define(module, "rescore", rescore);
}

}  // namespace rabbet::python
