#include "core/check.h"
#include "core/frame.h"
#include "ops/bits/search/kernels.h"
#include "rabbet/runtime.h"
#include "rabbet/search.h"

namespace rabbet::bits {
namespace {

using namespace detail;

constexpr const char* kSearch = "rabbet.bits.search";
constexpr const char* kRescore = "rabbet.bits.rescore";

void check_code_dtype(const Checker& check, const char* name, const TensorView& view) {
  if (kFloats.contains(view.dtype)) {
    throw TypeError(kSearch, name, " has dtype ", view.dtype,
                    "; expected uint8 or int8 codes, which rabbet.bits.pack makes from floats.");
  }
  check.input(name, view, DTypeSet(DType::kUInt8) | DType::kInt8);
}

void check_arguments(const SearchArgs& args) {
  const Checker check(kSearch, "queries", args.queries);
  check_code_dtype(check, "queries", args.queries);
  check_code_dtype(check, "codes", args.codes);
  if (args.codes.dtype != args.queries.dtype) {
    throw TypeError(kSearch, "queries has dtype ", args.queries.dtype, ", but codes has ",
                    args.codes.dtype,
                    "; expected one dtype. An int8 code is the uint8 code minus an offset of 128, "
                    "so add 128 to the int8 side and convert it to uint8.");
  }
  check.axes("queries", args.queries, 1, 2, "(Q, B) or (B,)");
  const int64_t bytes = last_size(args.queries.shape);
  if (args.codes.ndim() != 2 || args.codes.shape[1] != bytes) {
    throw ValueError(kSearch, "codes has shape ", args.codes.shape, ", but the queries have ",
                     bytes, " bytes; expected (N, ", bytes, ").");
  }
  if (bytes > kMaxBits / 8) {
    throw ValueError(kSearch, "the queries have ", bytes, " bytes; expected at most ", kMaxBits / 8,
                     ", which is ", kMaxBits, " bits.");
  }
  const int64_t count = args.codes.shape[0];
  if (count > kMaxCodes) {
    throw ValueError(kSearch, "codes has ", count, " rows; expected at most ", kMaxCodes, ".");
  }
  check.range("k", args.k, 1, kMaxNeighbors);
  if (args.mask) check.input("mask", *args.mask, DType::kBool, {count});
  check.output("distances", args.distances, DType::kInt32, with_last(args.queries.shape, args.k));
  check.output("ids", args.ids, DType::kInt64, args.distances.shape);
}

/// Gives the problem its lists, for a plan of either kind.
template <class Plan>
void take_lists(Frame& frame, const Plan& plan, int workers, SearchProblem& problem) {
  problem.workers = workers;
  problem.capacity = plan.capacity;
  problem.lists = frame.take<Key>(plan.batch_queries * workers * plan.capacity);
  problem.sizes = frame.take<int32_t>(plan.batch_queries * workers);
}

/// Batches run one after another, so that the workspace stops growing with the queries.
void for_each_batch(const SearchProblem& problem, int64_t batch_queries,
                    FunctionRef<void(const SearchProblem&)> body) {
  for (int64_t first = 0; first < problem.queries.count; first += batch_queries) {
    SearchProblem batch = problem;
    batch.queries.data = problem.queries.row(first);
    batch.queries.count = smaller(problem.queries.count - first, batch_queries);
    batch.out = {problem.out.distances + first * problem.k, problem.out.ids + first * problem.k};
    body(batch);
  }
}

size_t search_on_cpu(Frame& frame, const SearchShape& shape, SearchProblem problem) {
  const CpuSearchPlan plan = plan_cpu_search(shape, num_threads());
  take_lists(frame, plan, plan.workers, problem);
  char* prepared = frame.take<char>(plan.batch_queries * plan.query_bytes);
  return frame.run([&](const Queue& queue) {
    Interruption interruption;
    for_each_batch(problem, plan.batch_queries, [&](const SearchProblem& batch) {
      RABBET_CPU_KERNEL(queue.caps, search)(batch, plan, prepared, interruption);
    });
  });
}

#ifdef RABBET_WITH_CUDA
size_t search_on_gpu(Frame& frame, const SearchShape& shape, SearchProblem problem) {
  const GpuSearchPlan plan = plan_gpu_search(shape, frame.caps());
  take_lists(frame, plan, plan.workers * plan.worker_lists, problem);
  auto* standings = frame.take<Standing>(plan.batch_queries);
  auto* best = frame.take<Key>(plan.batch_queries * shape.k);
  return frame.run([&](const Queue& queue) {
    for_each_batch(problem, plan.batch_queries, [&](const SearchProblem& batch) {
      bool first = true;
      const auto run_round = [&](int64_t begin, int64_t end, bool seeds, bool last) {
        const int workers = static_cast<int>(smaller<int64_t>(plan.workers, end - begin));
        const SearchRound round{.order = plan.order,
                                .first_tile = plan.order.at(begin),
                                .tiles = end - begin,
                                .worker_step = plan.order.at(workers),
                                .workers = workers,
                                .lists = workers * plan.worker_lists,
                                .first = first,
                                .seeds = seeds,
                                .last = last,
                                .standings = standings,
                                .best = best};
        if (!plan.hopper) {
          gpu::scan(batch, round, queue);
        } else if constexpr (kBuiltForHopper) {
          sm90::scan(batch, round, plan, queue);
        }
        gpu::merge(batch, round, queue);
        first = false;
      };
      if (plan.seed_tiles > 0) run_round(0, plan.seed_tiles, true, false);
      for (int i = 0; i < plan.rounds; ++i) {
        run_round(i == 0 ? 0 : plan.round_ends[i - 1], plan.round_ends[i], false,
                  i + 1 == plan.rounds);
      }
    });
  });
}
#endif

size_t size_or_run(const SearchArgs& args, const Context* ctx) {
  check_arguments(args);
  Frame frame(kSearch, args.queries.device, ctx);
  if (args.ids.numel() == 0) return frame.run([](const Queue&) {});
  SearchProblem problem{};
  problem.queries = frame.rows_input(args.queries, frame.caps().cuda ? 16 : 1);
  problem.codes = frame.rows_input(
      args.codes, code_alignment(problem.queries.count, args.codes.shape[0], frame.caps()));
  if (args.mask) problem.mask = static_cast<const uint8_t*>(frame.dense_input(*args.mask));
  problem.k = static_cast<int>(args.k);
  problem.out = {static_cast<int32_t*>(frame.dense_output(args.distances)),
                 static_cast<int64_t*>(frame.dense_output(args.ids))};
  const SearchShape shape{problem.queries.count, problem.codes.count, problem.codes.length,
                          problem.k, problem.codes.rows_aligned(16)};
#ifdef RABBET_WITH_CUDA
  if (frame.caps().cuda) return search_on_gpu(frame, shape, problem);
#endif
  return search_on_cpu(frame, shape, problem);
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
  check_arguments(args);
  Frame frame(kRescore, args.queries.device, ctx);
  if (args.ids.numel() == 0) return frame.run([](const Queue&) {});
  RescoreProblem problem{};
  problem.queries = frame.rows_input(args.queries);
  stage_vectors(frame, args.vectors, problem);
  problem.candidates = static_cast<const int64_t*>(frame.dense_input(args.candidates));
  problem.candidate_count = last_size(args.candidates.shape);
  problem.k = args.k;
  problem.scores = static_cast<float*>(frame.dense_output(args.scores));
  problem.ids = static_cast<int64_t*>(frame.dense_output(args.ids));
  problem.scored = frame.take<Scored>(args.candidates.numel());
  return frame.run([&](const Queue& queue) { RABBET_KERNEL(queue.caps, rescore)(problem, queue); });
}

}  // namespace

RABBET_DEFINE_OPERATOR(search, SearchArgs)
RABBET_DEFINE_OPERATOR(rescore, RescoreArgs)

}  // namespace rabbet::bits
