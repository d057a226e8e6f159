#include "core/check.h"
#include "ops/bits/index/math.h"
#include "ops/bits/search/run.h"

namespace rabbet::detail {
namespace {

constexpr const char* kSearch = "rabbet.bits.Index.search";

/// Rows are coded in batches of about this many elements, which bounds the workspace.
constexpr int64_t kCpuBatchElements = 1 << 20;
constexpr int64_t kGpuBatchElements = 1 << 24;

CodeProblem check_arguments(const CodeArgs& args) {
  const Checker check(args.op, "the index", args.mean);
  const int64_t size = last_size(args.mean.shape);
  const int64_t width = last_size(args.rotation.shape);
  const int64_t blocks = last_size(args.rotation.shape, 2);
  check.input("mean", args.mean, DType::kFloat32, {size});
  check.input("rotation", args.rotation, DType::kFloat32, {blocks, width, width});
  const int64_t bits = blocks * width;
  if (width % kSumParts != 0 || bits != round_up(size, 128) || size < 1 || size > 1 << 14) {
    throw ValueError(args.op, "rotation has shape ", args.rotation.shape, ", which does not suit ",
                     size, " elements.");
  }
  check.input(args.name, args.vectors, kFloats);
  check.axes(args.name, args.vectors, 1, 2, "(N, D) or (D,)");
  if (last_size(args.vectors.shape) != size) {
    throw ValueError(args.op, args.name, " has shape ", args.vectors.shape,
                     ", but the index was fitted on vectors of ", size, " elements; expected (N, ",
                     size, ").");
  }
  CodeProblem problem{};
  problem.blocks = static_cast<int>(blocks);
  problem.width = static_cast<int>(width);
  problem.metric = args.metric;
  problem.are_queries = args.are_queries;
  const Dims& shape = args.vectors.shape;
  check.output("codes", args.codes, DType::kUInt8, with_last(shape, problem.code_bytes()));
  check.output("terms", args.terms, DType::kFloat32, with_last(shape, problem.term_count()));
  if (args.kept) check.output("kept", *args.kept, kFloats | DType::kInt16, shape);
  return problem;
}

size_t size_or_run(const CodeArgs& args, const Context* ctx) {
  CodeProblem problem = check_arguments(args);
  Frame frame(args.op, args.mean.device, ctx);
  if (args.terms.numel() == 0) return frame.run([](const Queue&) {});
  problem.vectors = frame.rows_input(args.vectors);
  problem.mean = static_cast<const float*>(frame.dense_input(args.mean));
  problem.rotation = static_cast<const float*>(frame.dense_input(args.rotation));
  problem.codes = static_cast<uint8_t*>(frame.dense_output(args.codes));
  problem.terms = static_cast<float*>(frame.dense_output(args.terms));
  if (args.kept) problem.kept = frame.rows_output(*args.kept);
  if (problem.kept.dtype == DType::kInt16) problem.kept.dtype = DType::kBFloat16;
  const int64_t count = problem.vectors.count;
  const int64_t batch_rows =
      smaller((frame.caps().cuda ? kGpuBatchElements : kCpuBatchElements) / problem.bits(), count);
  problem.residuals = frame.take<float>(batch_rows * problem.bits());
  problem.rotated = frame.take<float>(batch_rows * problem.bits());
  return frame.run([&](const Queue& queue) {
    Interruption interruption;
    for (int64_t first = 0; first < count; first += batch_rows) {
      if (!queue.caps.cuda && interruption.requested()) break;
      CodeProblem batch = problem;
      batch.vectors.data = problem.vectors.row(first);
      batch.vectors.count = smaller(count - first, batch_rows);
      batch.codes += first * problem.code_bytes();
      batch.terms += first * problem.term_count();
      if (args.kept) batch.kept.data = problem.kept.row(first);
      RABBET_KERNEL(queue.caps, code_vectors)(batch, queue);
    }
    interruption.throw_if_requested();
  });
}

/// Kernels load these structs whole, and so need them aligned.
template <class Terms>
const Terms* stage_terms(Frame& frame, const TensorView& terms) {
  const void* data = frame.dense_input(terms);
  if (!is_aligned(data, alignof(Terms))) {
    throw ValueError(kSearch, "the terms are misaligned; expected them in an array of their own.");
  }
  return static_cast<const Terms*>(data);
}

size_t size_or_run(const EstimateArgs& args, const Context* ctx) {
  const Checker check(kSearch, "the index", args.codes);
  const int64_t count = last_size(args.codes.shape, 1);
  const int64_t bytes = round_up(last_size(args.codes.shape), 16);
  const Dims& shape = args.queries.shape;
  check.input("codes", args.codes, DType::kUInt8, {count, bytes});
  check.range("the number of rows", count, 0, FineKey::kMostRows);
  check.input("factors", args.factors, DType::kFloat32, {count, 2});
  check.input("the rows' tags", args.row_tags, DType::kInt32, {count});
  check.axes("queries", args.queries, 1, 2, "(Q, D) or (D,)");
  check.input("queries", args.queries, DType::kUInt8, with_last(shape, Estimate::kPlanes * bytes));
  check.input("estimates", args.estimates, DType::kFloat32, with_last(shape, 4));
  if (args.query_tags) check.input("tags", *args.query_tags, DType::kInt32, {last_size(shape, 1)});
  check.range("k", args.k, 1, bits::kMaxNeighbors);
  check.output("costs", args.costs, DType::kFloat32, with_last(shape, args.k));
  check.output("rows", args.rows, DType::kInt64, args.costs.shape);

  Frame frame(kSearch, args.codes.device, ctx);
  if (args.rows.numel() == 0) return frame.run([](const Queue&) {});
  SearchProblem problem = start_search(frame, args.queries, args.codes, args.k, Measure::kEstimate);
  SearchOptions& options = problem.options;
  options.estimates = stage_terms<Estimate>(frame, args.estimates);
  options.factors = stage_terms<RowFactors>(frame, args.factors);
  if (args.query_tags) {
    options.query_tags = static_cast<const int32_t*>(frame.dense_input(*args.query_tags));
    options.row_tags = static_cast<const int32_t*>(frame.dense_input(args.row_tags));
  }
  problem.out.distances = static_cast<int32_t*>(frame.dense_output(args.costs));
  problem.out.ids = static_cast<int64_t*>(frame.dense_output(args.rows));
  return run_search(frame, problem, false, false);
}

size_t size_or_run(const bits::RescoreArgs& args, const Context* ctx) {
  return size_or_run_rescore(args, true, ctx);
}

}  // namespace

RABBET_DEFINE_OPERATOR(code_vectors, CodeArgs)
RABBET_DEFINE_OPERATOR(search_estimates, EstimateArgs)
RABBET_DEFINE_OPERATOR(rescore_by_distance, bits::RescoreArgs)

}  // namespace rabbet::detail
