#include "python/call.h"
#include "rabbet/search.h"

namespace rabbet::python {
namespace {

/// The shape of both results. k is checked here too, since it must be a size that can exist.
Dims result_shape(const Call& call, const TensorView& queries, int64_t k, int64_t most) {
  detail::Checker(call.op(), "queries", queries).range("k", k, 1, most);
  return detail::with_last(queries.shape, k);
}

/// Describes the distances and the ids, whose dtype follows from the metric.
template <class Args>
void describe_results(Call& call, Args& args, const Dims& shape, Any tanimoto) {
  if (is_truthy(tanimoto)) args.metric = bits::Metric::kTanimoto;
  call.result(args.distances, shape, is_truthy(tanimoto) ? DType::kFloat32 : DType::kInt32);
  call.result(args.ids, shape, DType::kInt64);
}

nb::object search(Any queries, Any codes, Any k, Any mask, Any tanimoto) {
  Call call("rabbet.bits.search");
  bits::SearchArgs args{
      call.input("queries", queries),   call.input("codes", codes), call.integer("k", k), {}, {},
      call.optional_input("mask", mask)};
  describe_results(call, args, result_shape(call, args.queries, args.k, bits::kMaxNeighbors),
                   tanimoto);
  return call.run(args, bits::search_workspace, bits::search);
}

nb::object search_radius(Any queries, Any codes, Any radius, Any mask, Any tanimoto, Any places) {
  Call call("rabbet.bits.search_radius");
  bits::SearchRadiusArgs args{call.input("queries", queries),
                              call.input("codes", codes),
                              call.real("radius", radius),
                              {},
                              {},
                              {},
                              call.optional_input("mask", mask)};
  call.result(args.offsets, {detail::last_size(args.queries.shape, 1) + 1}, DType::kInt64);
  describe_results(call, args, {call.integer("limit", places)}, tanimoto);
  return call.run(args, bits::search_radius_workspace, bits::search_radius);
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

/// In ../index/bind.cpp.
void bind_index(nb::module_& module);

void bind_search(nb::module_& module) {
  define(module, "search", search);
  define(module, "search_radius", search_radius);
  define(module, "rescore", rescore);
  bind_index(module);
}

}  // namespace rabbet::python
