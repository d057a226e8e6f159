#include "ops/sparse/multigrid/cycle.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "ops/sparse/algebra/kernels.h"

namespace rabbet::detail {
namespace {

/// One kernel is faster than a product and a pass, except for a large matrix of scalars.
bool is_worth_fusing(const Bsr& matrix) {
  return matrix.block_cols > 1 || matrix.room < 15'000'000;
}

/// The steps of the smoother, before the coarser levels and again after them. For scalars, a second
/// one costs more time than it saves.
int steps_of(const Level& level) { return level.matrix.block_rows > 1 ? 2 : 1; }

/// The length of such a step: 1 over a root of Chebyshev's polynomial on the eigenvalues that are
/// to be damped. It amplifies none below the sum of that range's ends, which leaves room for an
/// estimate of the largest that is too low.
float step_length(const Level& level, int step) {
  constexpr double kHighest = 1.05;
  const int steps = steps_of(level);
  const double lowest = 0.3 / steps;
  const double wave = std::cos(std::numbers::pi * (step + 0.5) / steps);
  const double share = (kHighest + lowest + (kHighest - lowest) * wave) / 2;
  return static_cast<float>(1 / (share * level.largest_eigenvalue));
}

}  // namespace

Cycle::Product::Product(Frame& frame, const Bsr& matrix, bool is_uneven)
    : matrix_(matrix),
      plan_(frame, matrix, 1),
      is_fused_(frame.caps().cuda && !is_uneven && is_worth_fusing(matrix)) {}

void Cycle::Product::operator()(const float* vector, Relax relax, const Queue& queue) {
  if constexpr (kBuiltForCuda) {
    if (is_fused_) return gpu::multiply_and_relax(matrix_, vector, relax, queue);
  }
  RABBET_KERNEL(queue.caps, multiply)(
      {matrix_, vector, relax.out, 1, plan_, std::exchange(has_run_, true)}, queue);
  relax.y = relax.out;
  for_each(queue, matrix_.grid_rows * matrix_.block_rows, 1, relax);
}

Cycle::Cycle(Frame& frame, const Hierarchy& hierarchy)
    : hierarchy_(hierarchy), exponent_(frame.take<int32_t>(1)) {
  for (const Level& level : hierarchy.levels) {
    stages_.push_back({frame.take<float>(level.size()),
                       frame.take<float>(level.size()),
                       frame.take<float>(level.size()),
                       {frame, level.matrix, level.is_uneven},
                       {frame, level.prolongation, level.is_uneven},
                       {frame, level.restriction, level.is_uneven}});
  }
}

void Cycle::apply(const void* r, void* z, const Queue& queue) {
  const int64_t nodes = hierarchy_.levels[0].matrix.grid_rows;
  const int64_t side = hierarchy_.levels[0].matrix.block_rows;
  const double* weights = hierarchy_.weights.get();
  const Boundary entry{weights, side, {r, hierarchy_.dtype}, stages_[0].b, exponent_};
  for_each(queue, 1, 1, ClearExponent{exponent_});
  for_each(queue, nodes, side, FindExponent{entry});
  for_each(queue, nodes, side, Enter{entry});
  solve(0, queue);
  for_each(queue, nodes, side,
           Leave{{weights, side, {z, hierarchy_.dtype}, stages_[0].x, exponent_}});
}

void Cycle::solve(size_t depth, const Queue& queue) {
  const Level& level = hierarchy_.levels[depth];
  Stage& stage = stages_[depth];
  if (level.inverse) {
    return for_each(queue, level.size(), 1,
                    ApplyInverse{level.inverse.get(), level.size(), stage.b, stage.x});
  }
  const auto smooth = [&](int first_step) {
    for (int step = first_step; step < steps_of(level); ++step) {
      stage.multiply(stage.x, {stage.y, stage.x, step_length(level, step), stage.b}, queue);
      std::swap(stage.x, stage.y);
    }
  };

  // From x = 0, the first step needs no product.
  for_each(queue, level.size(), 1, Relax{stage.x, nullptr, step_length(level, 0), stage.b});
  smooth(1);
  if (depth + 1 < stages_.size()) {
    const Stage& next = stages_[depth + 1];
    stage.multiply(stage.x, {stage.y, nullptr, 1, stage.b}, queue);
    stage.restrict_to_next(stage.y, {next.b, nullptr, -1}, queue);
    solve(depth + 1, queue);
    stage.prolong(next.x, {stage.y, stage.x, -1}, queue);
    std::swap(stage.x, stage.y);
  }
  smooth(0);
}

void Cycle::check_fixed(const char* op, const uint8_t* fixed, double* scratch,
                        const Queue& queue) const {
  const CompareFlags compare{fixed, hierarchy_.fixed.get()};
  if (const double count = totals(queue, hierarchy_.levels[0].size(), 1, compare, scratch)[0];
      count > 0) {
    throw ValueError(op, "fixed differs from the Multigrid's in ", static_cast<int64_t>(count),
                     " places; expected a Multigrid that was made with the same fixed.");
  }
}

}  // namespace rabbet::detail
