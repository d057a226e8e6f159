// Multigrid and its cycle: checks and staging.
#include "cuda/device.h"
#include "ops/sparse/multigrid/cycle.h"
#include "ops/sparse/multigrid/transfer.h"
#include "ops/sparse/operands.h"

namespace rabbet::detail {

const Hierarchy& hierarchy_of(const sparse::Multigrid& multigrid) { return *multigrid.hierarchy_; }

void Hierarchy::check_fits(const char* op, const char* name, const TensorView& array,
                           int64_t size) const {
  if (array.dtype != dtype) {
    throw TypeError(op, name, " has dtype ", array.dtype, "; expected ", dtype,
                    ", which the Multigrid was made for.");
  }
  if (array.device != device || size != levels[0].size()) {
    throw ValueError(op, name, " has size ", size, " on ", array.device, "; expected ",
                     levels[0].size(), " on ", device, ", which the Multigrid was made for.");
  }
}

}  // namespace rabbet::detail

namespace rabbet::sparse {
namespace {

using namespace detail;

constexpr int64_t kMostModes = 64;

/// Calls work(matrix, memory) with a dense form of the matrix that has no spare room, and waits for
/// the device. After that, any stream may use what the work has made.
void with_matrix(const char* op, const BsrView& view, const Context& ctx, const Allocator& allocate,
                 FunctionRef<void(const Bsr&, const Memory&)> work) {
  const Device device = view.offsets.device;
  check_context(op, ctx, device, 0);
  refuse_capture(op, "making the levels", &ctx);
  const gpu::DeviceGuard guard(device);
  const Memory memory(ctx, {device_caps(op, device), ctx.stream}, allocate);
  memory.with_workspace([&](const Context* staging) {
    Frame frame(op, device, staging);
    Bsr matrix = stage_matrix(frame, view);
    return frame.run([&](const Queue& queue) {
      matrix.room = read_back(queue, matrix.offsets + matrix.grid_rows, 1)[0];
      work(matrix, memory);
      read_back(queue, matrix.offsets, 1);
    });
  });
}

bool have_one_structure(const Bsr& a, const Bsr& b, const Memory& memory) {
  const Owned<double> scratch = memory.take<double>(kTotalsScratch);
  const auto agree = [&](const int32_t* left, const int32_t* right, int64_t count) {
    return totals(memory.queue(), count, 1, CompareIndices{left, right}, scratch.get())[0] == 0;
  };
  return a.grid_rows == b.grid_rows && a.room == b.room &&
         agree(a.offsets, b.offsets, a.grid_rows) && agree(a.columns, b.columns, a.room);
}

size_t size_or_run(const CycleArgs& args, const Context* ctx) {
  constexpr const char* kOp = "rabbet.sparse.Multigrid.__call__";
  if (args.multigrid == nullptr) throw ValueError(kOp, "multigrid is null; expected one.");
  const Hierarchy& hierarchy = hierarchy_of(*args.multigrid);
  const Checker check(kOp, "r", args.r);
  const Dims shape{hierarchy.levels[0].size()};
  check.input("r", args.r, hierarchy.dtype, shape);
  check.output("z", args.z, hierarchy.dtype, shape);
  hierarchy.check_fits(kOp, "r", args.r, shape[0]);

  Frame frame(kOp, hierarchy.device, ctx);
  const void* r = frame.dense_input(args.r);
  void* z = frame.dense_output(args.z);
  Cycle cycle(frame, hierarchy);
  return frame.run([&](const Queue& queue) {
    if (shape[0] > 0) cycle.apply(r, z, queue);
  });
}

}  // namespace

Multigrid::Multigrid(const MultigridArgs& args, const Context& ctx, const Allocator& allocate) {
  constexpr const char* kOp = "rabbet.sparse.Multigrid";
  const Checker check = check_square_matrix(kOp, args.matrix);
  const TensorView values = args.matrix.values.value_or(TensorView());
  const int64_t size = args.matrix.grid.rows * values.shape[1];
  const auto made = std::make_shared<Hierarchy>();
  made->device = values.device;
  made->dtype = values.dtype;
  made->mode_count = values.shape[1];
  if (args.fixed) check.input("fixed", *args.fixed, DType::kBool, {size});
  if (args.modes) {
    made->mode_count = last_size(args.modes->shape);
    check.axes("modes", *args.modes, 2, 2, "(size, m)");
    check.input("modes", *args.modes, values.dtype, {size, made->mode_count});
    check.range("the number of modes", made->mode_count, 1, kMostModes);
  }
  with_matrix(kOp, args.matrix, ctx, allocate, [&](const Bsr& matrix, const Memory& memory) {
    if (args.fixed) made->fixed = std::static_pointer_cast<uint8_t>(memory.copy_of(*args.fixed));
    if (args.modes) made->modes = memory.copy_of(*args.modes);
    build_levels(*made, matrix, nullptr, memory);
  });
  hierarchy_ = made;
}

Multigrid Multigrid::updated(const BsrView& matrix, const Context& ctx,
                             const Allocator& allocate) const {
  constexpr const char* kOp = "rabbet.sparse.Multigrid.update";
  check_square_matrix(kOp, matrix);
  const TensorView values = matrix.values.value_or(TensorView());
  hierarchy_->check_fits(kOp, "the matrix", values, matrix.grid.rows * values.shape[1]);
  const auto made = std::make_shared<Hierarchy>(*hierarchy_);
  made->levels.clear();
  with_matrix(kOp, matrix, ctx, allocate, [&](const Bsr& staged, const Memory& memory) {
    const Bsr& before = hierarchy_->levels[0].matrix;
    if (staged.block_rows != before.block_rows || !have_one_structure(staged, before, memory)) {
      throw ValueError(kOp,
                       "the matrix has another structure than the Multigrid's; expected new values "
                       "on the same blocks. Make a new Multigrid for it.");
    }
    build_levels(*made, staged, hierarchy_.get(), memory);
  });
  Multigrid result = *this;
  result.hierarchy_ = made;
  return result;
}

std::vector<int64_t> Multigrid::levels() const {
  std::vector<int64_t> sizes;
  sizes.reserve(hierarchy_->levels.size());
  for (const Level& level : hierarchy_->levels) sizes.push_back(level.size());
  return sizes;
}

RABBET_DEFINE_OPERATOR(cycle, CycleArgs)

}  // namespace rabbet::sparse
