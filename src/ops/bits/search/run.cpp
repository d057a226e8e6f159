// Runs a search: its batches of queries, and on a GPU the rounds of each.
#include "ops/bits/search/run.h"

#include "rabbet/runtime.h"

namespace rabbet::detail {
namespace {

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
    batch.options.first_query = first;
    if (!problem.has_radius()) {
      batch.out.distances += first * problem.k;
      batch.out.ids += first * problem.k;
    }
    body(batch);
  }
}

size_t search_on_cpu(Frame& frame, const SearchShape& shape, SearchProblem problem) {
  const CpuSearchPlan plan = plan_cpu_search(shape, num_threads());
  take_lists(frame, plan, plan.workers, problem);
  const int64_t planes = plan.batch_queries * planes_of(shape.measure);
  char* prepared = frame.take<char>((1 + planes) * plan.query_bytes);
  return frame.run([&](const Queue& queue) {
    Interruption interruption;
    if (shape.has_radius) *problem.options.matches.count = 0;
    for_each_batch(problem, plan.batch_queries, [&](const SearchProblem& batch) {
      RABBET_CPU_KERNEL_IN(POPCOUNT, queue.caps, search)(batch, plan, prepared, interruption);
    });
    if (shape.has_radius) cpu::write_matches(problem);
  });
}

#ifdef RABBET_WITH_CUDA
void scan(const SearchShape& shape, const GpuSearchPlan& plan, const SearchProblem& batch,
          const SearchRound& round, const Queue& queue) {
  switch (plan.scan) {
    case GpuScan::kHopper:
      if constexpr (kBuiltForHopper) {
        (shape.sieves() ? sm90::sieve : sm90::scan)(batch, round, plan, queue);
      }
      return;
    case GpuScan::kHeld: return gpu::scan_held(batch, round, queue);
    case GpuScan::kStaged: return gpu::scan_staged(batch, round, queue);
    case GpuScan::kDirect: return (shape.sieves() ? gpu::sieve : gpu::scan)(batch, round, queue);
    case GpuScan::kShortRows: return gpu::scan_short_rows(batch, round, queue);
  }
}

size_t search_on_gpu(Frame& frame, const SearchShape& shape, SearchProblem problem) {
  if (FewCodes::suits(shape)) {
    return frame.run([&](const Queue& queue) { gpu::search_few_codes(problem, queue); });
  }
  const GpuSearchPlan plan = plan_gpu_search(shape, frame.caps());
  take_lists(frame, plan, plan.workers * plan.worker_lists, problem);
  auto* standings = frame.take<Standing>(plan.batch_queries);
  auto* best = frame.take<Key>(plan.batch_queries * shape.k);
  if (shape.masks_each) {
    const int64_t tiles = ceil_div(shape.codes, ScanLayout::kTileRows);
    problem.options.mask_bits =
        frame.take<uint8_t>(plan.batch_queries * tiles * GpuSearchPlan::kMaskTileBytes);
  }
  return frame.run([&](const Queue& queue) {
    if (shape.has_radius) gpu::clear_matches(problem, queue);
    for_each_batch(problem, plan.batch_queries, [&](const SearchProblem& batch) {
      if (shape.masks_each) gpu::pack_masks(batch, queue);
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
        scan(shape, plan, batch, round, queue);
        if (!shape.has_radius) gpu::merge(batch, round, queue);
        first = false;
      };
      if (plan.seed_tiles > 0) run_round(0, plan.seed_tiles, true, false);
      for (int i = 0; i < plan.rounds; ++i) {
        run_round(i == 0 ? 0 : plan.round_ends[i - 1], plan.round_ends[i], false,
                  i + 1 == plan.rounds);
      }
    });
    if (shape.has_radius) gpu::write_matches(problem, queue);
  });
}
#endif

}  // namespace

SearchProblem start_search(Frame& frame, const TensorView& queries, const TensorView& codes,
                           int64_t k, Measure measure) {
  SearchProblem problem{};
  problem.queries = frame.rows_input(queries, frame.caps().cuda ? 16 : 1);
  problem.codes = frame.rows_input(
      codes, code_alignment(measure, problem.queries.count, codes.shape[0], frame.caps()));
  problem.k = static_cast<int>(k);
  problem.out.measure = measure;
  return problem;
}

size_t run_search(Frame& frame, SearchProblem problem, bool masks_each, bool has_radius) {
  // A plan needs a query. Only a search within a radius gets here without one, to write its offset.
  const SearchShape shape{.queries = larger<int64_t>(problem.queries.count, 1),
                          .codes = problem.codes.count,
                          .bytes = problem.codes.length,
                          .k = problem.k,
                          .alignment = alignment_of(problem.codes),
                          .measure = problem.measure(),
                          .masks_each = masks_each,
                          .has_radius = has_radius};
  if (has_radius) {
    Matches& matches = problem.options.matches;
    matches.count = frame.take<int64_t>(1);
    matches.found = frame.take<Match>(matches.capacity);
    if (frame.caps().cuda) matches.spare = frame.take<Match>(matches.capacity);
  }
#ifdef RABBET_WITH_CUDA
  if (frame.caps().cuda) return search_on_gpu(frame, shape, problem);
#endif
  return search_on_cpu(frame, shape, problem);
}

}  // namespace rabbet::detail
