#include <cmath>

#include "core/check.h"
#include "ops/bits/search/run.h"
#include "rabbet/search.h"

namespace rabbet::bits {
namespace {

using namespace detail;

constexpr const char* kSearch = "rabbet.bits.search";
constexpr const char* kSearchRadius = "rabbet.bits.search_radius";
constexpr const char* kRescore = "rabbet.bits.rescore";

void check_code_dtype(const char* op, const Checker& check, const char* name,
                      const TensorView& view) {
  if (kFloats.contains(view.dtype)) {
    throw TypeError(op, name, " has dtype ", view.dtype,
                    "; expected uint8 or int8 codes, which rabbet.bits.pack makes from floats.");
  }
  check.input(name, view, DTypeSet(DType::kUInt8) | DType::kInt8);
}

/// Checks what both searches take: queries, codes, mask and metric.
template <class Args>
void check_inputs(const char* op, const Checker& check, const Args& args) {
  const bool tanimoto = args.metric == Metric::kTanimoto;
  const char* under = tanimoto ? " under the Tanimoto metric." : ".";
  const int64_t most_bits = tanimoto ? kMaxTanimotoBits : kMaxBits;
  const int64_t most_codes = tanimoto ? kMaxTanimotoCodes : kMaxCodes;
  check_code_dtype(op, check, "queries", args.queries);
  check_code_dtype(op, check, "codes", args.codes);
  if (args.codes.dtype != args.queries.dtype) {
    throw TypeError(op, "queries has dtype ", args.queries.dtype, ", but codes has ",
                    args.codes.dtype,
                    "; expected one dtype. An int8 code is the uint8 code minus an offset of 128, "
                    "so add 128 to the int8 side and convert it to uint8.");
  }
  if (tanimoto && args.codes.dtype != DType::kUInt8) {
    throw TypeError(op, "queries and codes have dtype ", args.codes.dtype, "; expected uint8",
                    under, " Add 128 to an int8 code to get its bits.");
  }
  check.axes("queries", args.queries, 1, 2, "(Q, B) or (B,)");
  const int64_t bytes = last_size(args.queries.shape);
  if (args.codes.ndim() != 2 || args.codes.shape[1] != bytes) {
    throw ValueError(op, "codes has shape ", args.codes.shape, ", but the queries have ", bytes,
                     " bytes; expected (N, ", bytes, ").");
  }
  if (bytes > most_bits / 8) {
    throw ValueError(op, "the queries have ", bytes, " bytes; expected at most ", most_bits / 8,
                     ", which is ", most_bits, " bits", under);
  }
  const int64_t count = args.codes.shape[0];
  if (count > most_codes) {
    throw ValueError(op, "codes has ", count, " rows; expected at most ", most_codes, under);
  }
  if (!args.mask) return;
  const bool for_each = args.mask->ndim() == 2 && args.queries.ndim() == 2;
  check.input("mask", *args.mask, DType::kBool,
              for_each ? with_last(args.queries.shape, count) : Dims{count});
}

DType distance_dtype(Metric metric) {
  return metric == Metric::kTanimoto ? DType::kFloat32 : DType::kInt32;
}

bool masks_each(const std::optional<TensorView>& mask) { return mask && mask->ndim() == 2; }

/// Stages all that both searches have in common.
template <class Args>
SearchProblem stage(Frame& frame, const Args& args, int64_t k) {
  SearchProblem problem =
      start_search(frame, args.queries, args.codes, k,
                   args.metric == Metric::kTanimoto ? Measure::kTanimoto : Measure::kHamming);
  if (args.mask && masks_each(args.mask)) {
    problem.options.query_masks = frame.rows_input(*args.mask);
  } else if (args.mask) {
    problem.mask = static_cast<const uint8_t*>(frame.dense_input(*args.mask));
  }
  problem.out.distances = static_cast<int32_t*>(frame.dense_output(args.distances));
  problem.out.ids = static_cast<int64_t*>(frame.dense_output(args.ids));
  return problem;
}

size_t size_or_run(const SearchArgs& args, const Context* ctx) {
  const Checker check(kSearch, "queries", args.queries);
  check_inputs(kSearch, check, args);
  check.range("k", args.k, 1, kMaxNeighbors);
  check.output("distances", args.distances, distance_dtype(args.metric),
               with_last(args.queries.shape, args.k));
  check.output("ids", args.ids, DType::kInt64, args.distances.shape);

  Frame frame(kSearch, args.queries.device, ctx);
  if (args.ids.numel() == 0) return frame.run([](const Queue&) {});
  return run_search(frame, stage(frame, args, args.k), masks_each(args.mask), false);
}

/// The least key that is outside the radius.
Key bound_of(double radius, Metric metric) {
  if (radius < 0) return 0;
  if (metric == Metric::kTanimoto) {
    return FineKey::make(Fraction::first_past(static_cast<float>(smaller(radius, 1))), 0);
  }
  return make_key(static_cast<int32_t>(smaller(radius, kMaxBits)) + 1, 0);
}

size_t size_or_run(const SearchRadiusArgs& args, const Context* ctx) {
  const Checker check(kSearchRadius, "queries", args.queries);
  check_inputs(kSearchRadius, check, args);
  if (std::isnan(args.radius)) throw ValueError(kSearchRadius, "radius is NaN; expected a number.");
  const int64_t queries = last_size(args.queries.shape, 1);
  const int64_t places = last_size(args.ids.shape);
  check.output("offsets", args.offsets, DType::kInt64, {queries + 1});
  check.output("distances", args.distances, distance_dtype(args.metric), {places});
  check.output("ids", args.ids, DType::kInt64, {places});

  Frame frame(kSearchRadius, args.queries.device, ctx);
  SearchProblem problem = stage(frame, args, 1);
  Matches& matches = problem.options.matches;
  matches.bound = bound_of(args.radius, args.metric);
  matches.capacity = places;
  matches.queries = queries;
  matches.offsets = static_cast<int64_t*>(frame.dense_output(args.offsets));
  return run_search(frame, problem, masks_each(args.mask), true);
}

void check_arguments(const RescoreArgs& args) {
  const Checker check(kRescore, "queries", args.queries);
  check.input("queries", args.queries, kFloats);
  check.input("vectors", args.vectors, kFloats | DType::kInt8);
  check.input("ids", args.candidates, DType::kInt64);
  check.axes("queries", args.queries, 1, 2, "(Q, D) or (D,)");
  const int64_t length = last_size(args.queries.shape);
  if (args.vectors.ndim() != 2 || args.vectors.shape[1] != length) {
    throw ValueError(kRescore, "vectors has shape ", args.vectors.shape, ", but the queries have ",
                     length, " elements; expected (N, ", length, ").");
  }
  if (args.candidates.ndim() != args.queries.ndim() ||
      leading(args.candidates.shape) != leading(args.queries.shape)) {
    throw ValueError(kRescore, "ids has shape ", args.candidates.shape, ", but queries has shape ",
                     args.queries.shape, "; expected (Q, c) for (Q, D), or (c,) for (D,).");
  }
  check.range("k", args.k, 1, INT32_MAX);
  check.output("scores", args.scores, DType::kFloat32, with_last(args.queries.shape, args.k));
  check.output("the ranked ids", args.ids, DType::kInt64, args.scores.shape);
}

/// The vectors may be a file far larger than memory, so they are read in place at any strides. Only
/// a GPU needs its elements aligned.
void stage_vectors(Frame& frame, const TensorView& vectors, RescoreProblem& problem) {
  const int64_t element = size_of(vectors.dtype);
  problem.vector_dtype = vectors.dtype;
  problem.vector_count = vectors.shape[0];
  if (frame.caps().cuda && !is_aligned(vectors.data, element)) {
    problem.vectors = static_cast<const char*>(frame.dense_input(vectors));
    problem.row_stride_bytes = vectors.shape[1] * element;
    problem.element_stride_bytes = element;
    return;
  }
  frame.reads(vectors);
  problem.vectors = static_cast<const char*>(vectors.data);
  problem.row_stride_bytes = vectors.strides[0] * element;
  problem.element_stride_bytes = vectors.strides[1] * element;
}

size_t size_or_run(const RescoreArgs& args, const Context* ctx) {
  return size_or_run_rescore(args, false, ctx);
}

}  // namespace

RABBET_DEFINE_OPERATOR(search, SearchArgs)
RABBET_DEFINE_OPERATOR(search_radius, SearchRadiusArgs)
RABBET_DEFINE_OPERATOR(rescore, RescoreArgs)

}  // namespace rabbet::bits

namespace rabbet::detail {

size_t size_or_run_rescore(const bits::RescoreArgs& args, bool by_distance, const Context* ctx) {
  bits::check_arguments(args);
  Frame frame(bits::kRescore, args.queries.device, ctx);
  if (args.ids.numel() == 0) return frame.run([](const Queue&) {});
  RescoreProblem problem{};
  problem.queries = frame.rows_input(args.queries);
  bits::stage_vectors(frame, args.vectors, problem);
  problem.candidates = static_cast<const int64_t*>(frame.dense_input(args.candidates));
  problem.candidate_count = last_size(args.candidates.shape);
  problem.by_distance = by_distance;
  problem.k = args.k;
  problem.scores = static_cast<float*>(frame.dense_output(args.scores));
  problem.ids = static_cast<int64_t*>(frame.dense_output(args.ids));
  problem.scored = frame.take<Scored>(args.candidates.numel());
  return frame.run([&](const Queue& queue) { RABBET_KERNEL(queue.caps, rescore)(problem, queue); });
}

}  // namespace rabbet::detail
