// Halves the bytes that a hierarchy keeps, and that each cycle reads, where that does no harm.
//
// Each coarse level was made from the exact matrices, so rounding them afterwards leaves the cycle
// symmetric and positive definite. It only adds noise to each correction. The noise's energy is the
// square of the precision, and the correction's own is at least the smallest eigenvalue.
#include <cmath>

#include "ops/sparse/multigrid/cycle.h"
#include "ops/sparse/multigrid/transfer.h"
#include "ops/sparse/solve/vectors.h"

namespace rabbet::detail {
namespace {

/// With a smaller eigenvalue than this on the scaled first level, the noise costs more steps than
/// the bytes save. On a beam it adds a tenth to them at twice this, and doubles them at a
/// twentieth.
constexpr double kLeastEigenvalue = 3e-8;
/// Float16 is a little slower on the CPU, so there it is only for levels that would otherwise take
/// more than this many times the matrix's memory.
constexpr double kMostMemoryOnCpu = 1.25;

int64_t bytes_of(const Bsr& matrix, DType dtype) {
  return matrix.room * (matrix.block_rows * matrix.block_cols * size_of(dtype) + 4);
}

bool is_worth_narrowing(const Hierarchy& hierarchy) {
  if (hierarchy.levels[0].inverse) return false;
  if (hierarchy.device.is_cuda()) return true;
  int64_t bytes = 0;
  for (const Level& level : hierarchy.levels) {
    bytes += bytes_of(level.matrix, DType::kFloat32);
    bytes += 2 * bytes_of(level.prolongation, DType::kFloat32);
  }
  const int64_t own = bytes_of(hierarchy.levels[0].matrix, hierarchy.dtype);
  return static_cast<double>(bytes) > kMostMemoryOnCpu * static_cast<double>(own);
}

/// A cycle is nearly the inverse, so two of them find the smallest eigenvalue's order of magnitude.
double smallest_eigenvalue(const Hierarchy& hierarchy, const Memory& memory, double* scratch) {
  double estimate = 0;
  memory.with_workspace([&](const Context* ctx) {
    Frame frame("rabbet.sparse.Multigrid", hierarchy.device, ctx);
    Cycle cycle(frame, hierarchy);
    return frame.run([&](const Queue& queue) {
      const VectorSpace space{queue, hierarchy.levels[0].size(), nullptr, scratch};
      const Reals b(cycle.scaled_input(), DType::kFloat32);
      space.fill_with_noise(b);
      for (int step = 0; step < 2; ++step) {
        const Multiple result = cycle.apply_scaled(queue);
        const Reals x(result.vector, DType::kFloat32);
        estimate = 1 / (result.factor * std::sqrt(space.dot(x, x)));
        space.combine(b, {{estimate * result.factor, x}});
      }
    });
  });
  return estimate;
}

}  // namespace

void narrow_levels(Hierarchy& hierarchy, const Memory& memory) {
  if (!is_worth_narrowing(hierarchy)) return;
  const Owned<double> scratch = memory.take<double>(kTotalsScratch);
  // Float32 cannot solve a system with so small an eigenvalue in any case.
  if (hierarchy.dtype == DType::kFloat64 &&
      !(smallest_eigenvalue(hierarchy, memory, scratch.get()) >= kLeastEigenvalue)) {
    return;
  }
  const auto narrow = [&](OwnedBsr& matrix) {
    if (matrix.room == 0) return true;
    const OwnedBsr result = memory.take_values(matrix, DType::kFloat16);
    const Narrow pass{static_cast<const float*>(matrix.values),
                      static_cast<Float16*>(result.memory[2].get())};
    const int64_t count = matrix.room * matrix.block_rows * matrix.block_cols;
    if (totals(memory.queue(), count, 1, pass, scratch.get())[0] > 0) return false;
    matrix = result;
    return true;
  };
  for (Level& level : hierarchy.levels) {
    // The restriction has the prolongation's values, so it fits if that does.
    if (level.is_fused && narrow(level.matrix) && narrow(level.prolongation)) {
      narrow(level.restriction);
    }
  }
}

}  // namespace rabbet::detail
