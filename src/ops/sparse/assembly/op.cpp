// Building a matrix: from triplets at once or by a plan, and the gradient of that.
#include "ops/sparse/assembly/kernels.h"
#include "ops/sparse/assembly/widening.h"
#include "ops/sparse/operands.h"

namespace rabbet::sparse {
namespace {

using namespace detail;

constexpr DTypeSet kIndices = kSignedIntegers | kUnsignedIntegers;

/// Checks the triplets' values, and returns the shape of those of a matrix with room for `room`.
Dims check_values(const char* op, const Checker& check, const char* name, const TensorView& values,
                  int64_t n, int64_t element_nodes, int64_t room) {
  check.input(name, values, kSparseValues);
  const Dims& shape = values.shape;
  const int64_t k = element_nodes;
  const bool whole_elements = k > 0 && n % k == 0 && n / k % k == 0;
  const bool by_element = whole_elements && shape.size() >= 3 && shape[0] == n / k / k &&
                          shape[1] == k && shape[2] == k;
  const int block_axes = shape.size() - (by_element ? 3 : 1);
  const Dims blocks =
      block_axes == 2 ? Dims{room, last_size(shape, 1), last_size(shape)} : Dims{room, 1, 1};
  if ((block_axes != 0 && block_axes != 2) || (!by_element && shape[0] != n) || blocks[1] == 0 ||
      blocks[2] == 0) {
    if (whole_elements) {
      throw ValueError(op, name, " has shape ", shape, "; expected ", Dims{n / k / k, k, k},
                       " or (", n / k / k, ", ", k, ", ", k,
                       ", br, bc) with br and bc at least 1.");
    }
    throw ValueError(op, name, " has shape ", shape, "; expected (", n, ",) or (", n,
                     ", br, bc) with br and bc at least 1.");
  }
  check.range("the size of a block", blocks[1] * blocks[2], 1, INT32_MAX / 4);
  return blocks;
}

void check_new_map(const Checker& check, const SummationMap& map, int64_t n) {
  check.output("source_offsets", map.source_offsets, DType::kInt32, {n + 1});
  check.output("sources", map.sources, DType::kInt32, {n});
}

/// Checks the arrays of a plan, and returns its number of triplets.
int64_t check_plan(const Checker& check, const TensorView& offsets, const SummationMap& map) {
  constexpr int64_t kMostOffsets = int64_t{INT32_MAX} + 1;
  check.range("the length of offsets", check_indices(check, "offsets", offsets), 1, kMostOffsets);
  check.range("the length of source_offsets",
              check_indices(check, "source_offsets", map.source_offsets), 1, kMostOffsets);
  const int64_t n = check_indices(check, "sources", map.sources);
  check.range("the length of sources", n, 0, INT32_MAX);
  return n;
}

/// Returns each block's range of sources, for a matrix with this much room.
Segments stage_plan(Frame& frame, const TensorView& offsets, const SummationMap& map,
                    int64_t room) {
  const int32_t* first_offset = index_input(frame, offsets);
  return {index_input(frame, map.source_offsets), smaller(room, map.source_offsets.shape[0] - 1),
          frame.runs() ? first_offset + offsets.shape[0] - 1 : nullptr, map.sources.shape[0]};
}

Checker check_triplets(const char* op, const Triplets& triplets, Grid grid) {
  const Checker check(op, "rows", triplets.rows);
  const int64_t n = check_indices(check, "rows", triplets.rows, kIndices);
  check.input("cols", triplets.cols, kIndices, {n});
  check.range("the number of triplets", n, 0, INT32_MAX);
  check_grid(check, grid);
  if (const auto* count = triplets.count ? std::get_if<TensorView>(&*triplets.count) : nullptr) {
    check.input("count", *count, kSignedIntegers | kUnsignedIntegers);
    check.one_element("count", *count);
  }
  if (triplets.mask) {
    const BsrView& mask = *triplets.mask;
    if (mask.grid.rows != grid.rows || mask.grid.cols != grid.cols) {
      throw ValueError(op, "mask has grid ", Dims{mask.grid.rows, mask.grid.cols}, "; expected ",
                       Dims{grid.rows, grid.cols}, ".");
    }
    check.input("mask", mask.offsets, DType::kInt32, {grid.rows + 1});
    check_indices(check, "mask.columns", mask.columns);
  }
  if (triplets.first_outside) {
    check.input("first_outside", *triplets.first_outside, DType::kInt32);
    check.one_element("first_outside", *triplets.first_outside);
  }
  return check;
}

TripletFilter stage_triplets(Frame& frame, IndexStaging& indices, const Triplets& triplets,
                             Grid grid) {
  const int64_t n = triplets.rows.shape[0];
  TripletFilter filter{indices.input(frame, triplets.rows),
                       indices.input(frame, triplets.cols),
                       n,
                       grid.rows,
                       grid.cols,
                       n};
  if (triplets.count) {
    if (const auto* count = std::get_if<TensorView>(&*triplets.count)) {
      filter.device_count = frame.strided_input(*count);
    } else {
      filter.count = std::get<int64_t>(*triplets.count);
    }
  }
  if (triplets.mask) {
    filter.mask_offsets = index_input(frame, triplets.mask->offsets);
    filter.mask_columns = index_input(frame, triplets.mask->columns);
  }
  return filter;
}

/// A map that the caller does not ask for goes in the workspace.
StructureProblem stage_structure(Frame& frame, const TripletFilter& filter, const BsrView& out,
                                 const std::optional<SummationMap>& map,
                                 const std::optional<TensorView>& first_outside) {
  return {filter,
          StructureScratch(frame, filter.n, filter.grid_rows),
          index_output(frame, out.offsets),
          index_output(frame, out.columns),
          map ? index_output(frame, map->source_offsets) : frame.take<int32_t>(filter.n + 1),
          map ? index_output(frame, map->sources) : frame.take<int32_t>(filter.n),
          first_outside ? index_output(frame, *first_outside) : nullptr,
          frame.take<int32_t>(frame.caps().cuda ? filter.n : 0)};
}

size_t size_or_run(const FromTripletsArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.from_triplets";
  const Checker check = check_triplets(kOp, args.triplets, args.out.grid);
  const int64_t n = args.triplets.rows.shape[0];
  const Dims blocks =
      args.values ? check_values(kOp, check, "values", *args.values, n, 0, n) : Dims{n, 1, 1};
  check_result(kOp, check, args.out, n, args.values, blocks);
  if (args.map) check_new_map(check, *args.map, n);

  Frame frame(kOp, args.triplets.rows.device, ctx);
  IndexStaging indices;
  TripletFilter filter = stage_triplets(frame, indices, args.triplets, args.out.grid);
  const void* values = args.values ? frame.dense_input(*args.values) : nullptr;
  const DType dtype = args.values ? args.values->dtype : DType::kFloat32;
  if (args.prune_zeros) {
    const int64_t size = blocks[1] * blocks[2];
    filter.prune = {static_cast<char*>(const_cast<void*>(values)), dtype, n, size,
                    size * size_of(dtype)};
  }
  const StructureProblem structure =
      stage_structure(frame, filter, args.out, args.map, args.triplets.first_outside);
  void* out = optional_output(frame, args.out.values);
  return frame.run([&](const Queue& queue) {
    indices.run(queue);
    RABBET_KERNEL(queue.caps, build_structure)(structure, queue);
    if (!args.values) return;
    RABBET_KERNEL(queue.caps, sum_blocks)(
        {{structure.source_offsets, n, structure.offsets + filter.grid_rows, n},
         structure.sources,
         values,
         out,
         dtype,
         blocks[1],
         blocks[2]},
        queue);
  });
}

size_t size_or_run(const PlanArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.plan";
  const Checker check = check_triplets(kOp, args.triplets, args.out.grid);
  const int64_t n = args.triplets.rows.shape[0];
  check_result(kOp, check, args.out, n, {}, {});
  check_new_map(check, args.map, n);

  Frame frame(kOp, args.triplets.rows.device, ctx);
  IndexStaging indices;
  const StructureProblem structure =
      stage_structure(frame, stage_triplets(frame, indices, args.triplets, args.out.grid), args.out,
                      args.map, args.triplets.first_outside);
  return frame.run([&](const Queue& queue) {
    indices.run(queue);
    RABBET_KERNEL(queue.caps, build_structure)(structure, queue);
  });
}

size_t size_or_run(const PlanElementsArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.plan_elements";
  constexpr int64_t kMostElementNodes = 46340;  // The square is below 2^31.
  const Checker check(kOp, "cells", args.cells);
  check.input("cells", args.cells, kIndices);
  check.axes("cells", args.cells, 2, 2, "(elements, nodes of an element)");
  const int64_t k = args.cells.shape[1];
  check.range("the number of nodes of an element", k, 1, kMostElementNodes);
  check.range("the number of elements", args.cells.shape[0], 0, INT32_MAX / (k * k));
  const int64_t n = args.cells.shape[0] * k * k;
  const Grid grid = args.out.grid;
  check_grid(check, grid);
  check_result(kOp, check, args.out, n, {}, {});
  check_new_map(check, args.map, n);

  Frame frame(kOp, args.cells.device, ctx);
  IndexStaging indices;
  const Strided cells = indices.input(frame, args.cells);
  TripletFilter filter{cells, cells, n, grid.rows, grid.cols, n};
  filter.element_nodes = k;
  const StructureProblem structure = stage_structure(frame, filter, args.out, args.map, {});
  return frame.run([&](const Queue& queue) {
    indices.run(queue);
    RABBET_KERNEL(queue.caps, build_structure)(structure, queue);
  });
}

size_t size_or_run(const AssembleArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.AssemblyPlan.assemble";
  const Checker check(kOp, "the plan", args.offsets);
  const int64_t n = check_plan(check, args.offsets, args.map);
  const Dims blocks = check_values(kOp, check, "values", args.values, n, args.element_nodes,
                                   args.out.ndim() > 0 ? args.out.shape[0] : 0);
  check.output("out", args.out, args.values.dtype, blocks);

  Frame frame(kOp, args.offsets.device, ctx);
  const GatherProblem problem{stage_plan(frame, args.offsets, args.map, blocks[0]),
                              index_input(frame, args.map.sources),
                              frame.dense_input(args.values),
                              frame.dense_output(args.out),
                              args.values.dtype,
                              blocks[1],
                              blocks[2]};
  return frame.run(
      [&](const Queue& queue) { RABBET_KERNEL(queue.caps, sum_blocks)(problem, queue); });
}

size_t size_or_run(const AssembleBackwardArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.assemble_backward";
  const Checker check(kOp, "the plan", args.offsets);
  const int64_t n = check_plan(check, args.offsets, args.map);
  const int64_t room = check_blocks(kOp, check, "grad_out", args.grad_out, kFloats);
  const Dims& blocks = args.grad_out.shape;
  check.output("grad_values", args.grad_values, args.grad_out.dtype, {n, blocks[1], blocks[2]});

  Frame frame(kOp, args.offsets.device, ctx);
  const Segments summed = stage_plan(frame, args.offsets, args.map, room);
  const int32_t* sources = index_input(frame, args.map.sources);
  auto* targets = frame.take<int32_t>(n);
  const GatherProblem gather{{nullptr, n, nullptr, n},
                             targets,
                             frame.dense_input(args.grad_out),
                             frame.dense_output(args.grad_values),
                             args.grad_out.dtype,
                             blocks[1],
                             blocks[2]};
  return frame.run([&](const Queue& queue) {
    RABBET_KERNEL(queue.caps, label_places)(summed, sources, targets, n, queue);
    RABBET_KERNEL(queue.caps, copy_blocks)(gather, false, queue);
  });
}

}  // namespace

RABBET_DEFINE_OPERATOR(from_triplets, FromTripletsArgs)
RABBET_DEFINE_OPERATOR(plan, PlanArgs)
RABBET_DEFINE_OPERATOR(plan_elements, PlanElementsArgs)
RABBET_DEFINE_OPERATOR(assemble, AssembleArgs)
RABBET_DEFINE_OPERATOR(assemble_backward, AssembleBackwardArgs)

}  // namespace rabbet::sparse
