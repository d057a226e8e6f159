#include "ops/bits/index/math.h"
#include "python/call.h"

namespace rabbet::python {
namespace {

using detail::last_size;
using detail::with_last;

constexpr const char* kSearch = "rabbet.bits.Index.search";

/// `keep` is a dtype or None.
nb::object code_vectors(Any vectors, Any mean, Any rotation, Any metric, Any keep, Any queries) {
  const bool are_queries = is_truthy(queries);
  Call call(are_queries ? kSearch : "rabbet.bits.Index.add");
  const char* name = are_queries ? "queries" : "vectors";
  // The mean is read first, so that the results are of the index's kind.
  const TensorView mean_view = call.input("mean", mean);
  detail::CodeArgs args{call.op(),
                        name,
                        call.input(name, vectors),
                        mean_view,
                        call.input("rotation", rotation),
                        static_cast<detail::IndexMetric>(call.integer("metric", metric)),
                        are_queries,
                        {},
                        {},
                        {}};
  const Dims& shape = args.vectors.shape;
  const int64_t bytes = detail::round_up(last_size(mean_view.shape), 128) / 8;
  call.result(args.codes, with_last(shape, bytes * (are_queries ? detail::Estimate::kPlanes : 1)),
              DType::kUInt8);
  call.result(args.terms, with_last(shape, are_queries ? 4 : 2), DType::kFloat32);
  if (keep.is_none()) {
    call.no_result();
  } else {
    call.result(args.kept.emplace(), shape,
                call.dtype("keep", keep, detail::kFloats | DType::kInt16));
  }
  return call.run(args, detail::code_vectors_workspace, detail::code_vectors);
}

nb::object search_estimates(Any queries, Any estimates, Any codes, Any factors, Any query_tags,
                            Any row_tags, Any k) {
  Call call(kSearch);
  detail::EstimateArgs args{call.input("queries", queries),
                            call.input("estimates", estimates),
                            call.input("codes", codes),
                            call.input("factors", factors),
                            call.optional_input("tags", query_tags),
                            call.input("the rows' tags", row_tags),
                            call.integer("k", k),
                            {},
                            {}};
  call.result(args.costs, with_last(args.queries.shape, args.k), DType::kFloat32);
  call.result(args.rows, args.costs.shape, DType::kInt64);
  return call.run(args, detail::search_estimates_workspace, detail::search_estimates);
}

nb::object rescore_kept(Any queries, Any kept, Any rows, Any k, Any by_distance) {
  Call call(kSearch);
  bits::RescoreArgs args{call.input("queries", queries),
                         call.input("kept", kept),
                         call.input("rows", rows),
                         call.integer("k", k),
                         {},
                         {}};
  if (args.vectors.dtype == DType::kInt16) args.vectors.dtype = DType::kBFloat16;
  call.result(args.scores, with_last(args.queries.shape, args.k), DType::kFloat32);
  call.result(args.ids, args.scores.shape, DType::kInt64);
  if (!is_truthy(by_distance)) return call.run(args, bits::rescore_workspace, bits::rescore);
  return call.run(args, detail::rescore_by_distance_workspace, detail::rescore_by_distance);
}

}  // namespace

void bind_index(nb::module_& module) {
  define(module, "code_vectors", code_vectors);
  define(module, "search_estimates", search_estimates);
  define(module, "rescore_kept", rescore_kept);
}

}  // namespace rabbet::python
