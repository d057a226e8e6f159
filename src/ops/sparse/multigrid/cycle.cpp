#include "ops/sparse/multigrid/cycle.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "ops/sparse/algebra/kernels.h"

namespace rabbet::detail {
namespace {

/// The factor on the correction that a level gets from the next. Modes beyond the constants, such
/// as rotations, show that the body can bend, and there the coarser levels are about this much too
/// stiff. Any positive factor leaves the cycle positive definite. Only one level has it, since on
/// several an excess would multiply.
float stretch_of(const Hierarchy& hierarchy, size_t depth) {
  return depth == 1 && hierarchy.mode_count > hierarchy.levels[0].matrix.block_rows ? 1.3F : 1;
}

/// The steps of the smoother, before the coarser levels and again after them. For scalars, a second
/// one saves more time than it costs only on a level that is a small part of the work.
int steps_of(const Bsr& matrix, const Bsr& finest) {
  return matrix.block_rows > 1 || 3 * matrix.room < finest.room ? 2 : 1;
}

/// The length of such a step: 1 over a root of Chebyshev's polynomial on the eigenvalues that are
/// to be damped. It amplifies none below the sum of that range's ends, which leaves room for an
/// estimate of the largest that is too low.
float step_length(const Level& level, int step, int steps) {
  constexpr double kHighest = 1.05;
  const double lowest = 0.3 / steps;
  const double wave = std::cos(std::numbers::pi * (step + 0.5) / steps);
  const double share = (kHighest + lowest + (kHighest - lowest) * wave) / 2;
  return static_cast<float>(1 / (share * level.largest_eigenvalue));
}

}  // namespace

Cycle::Product::Product(Frame& frame, const Bsr& matrix, bool is_fused)
    : matrix_(matrix), plan_(frame, matrix, 1), is_fused_(is_fused) {}

void Cycle::Product::operator()(Relax relax, const Queue& queue) {
  if (is_fused_) return RABBET_KERNEL(queue.caps, multiply_and_relax)(matrix_, relax, queue);
  RABBET_KERNEL(queue.caps, multiply)(
      {matrix_, relax.y.vector, relax.out, 1, plan_, std::exchange(has_run_, true)}, queue);
  relax.y.vector = relax.out;
  for_each(queue, matrix_.grid_rows * matrix_.block_rows, 1, relax);
}

Cycle::Cycle(Frame& frame, const Hierarchy& hierarchy)
    : hierarchy_(hierarchy), exponent_(frame.take<int32_t>(1)) {
  for (const Level& level : hierarchy.levels) {
    stages_.push_back({frame.take<float>(level.size()),
                       frame.take<float>(level.size()),
                       frame.take<float>(level.size()),
                       {frame, level.matrix, level.is_fused},
                       {frame, level.prolongation, level.is_fused},
                       {frame, level.restriction, level.is_fused}});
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
  for_each(queue, nodes, side,
           Leave{{weights, side, {z, hierarchy_.dtype}, nullptr, exponent_}, apply_scaled(queue)});
}

Multiple Cycle::solve(size_t depth, const Queue& queue) {
  const Level& level = hierarchy_.levels[depth];
  Stage& stage = stages_[depth];
  if (level.inverse) {
    for_each(queue, level.size(), 1,
             ApplyInverse{level.inverse.get(), level.size(), stage.b, stage.x});
    return {1, stage.x};
  }
  Multiple x;
  const auto advance = [&](Product& product, Multiple y, Multiple b) {
    product({stage.spare, y, x, b}, queue);
    std::swap(stage.x, stage.spare);
    x = {1, stage.x};
  };
  const auto smooth = [&] {
    const int steps = steps_of(level.matrix, hierarchy_.levels[0].matrix);
    for (int step = 0; step < steps; ++step) {
      const float length = step_length(level, step, steps);
      if (x.vector == nullptr) {
        // From 0, a step leads to a multiple of b, which need not be stored.
        x = {length, stage.b};
      } else {
        advance(stage.multiply, {-length * x.factor, x.vector}, {length, stage.b});
      }
    }
  };

  smooth();
  if (depth + 1 < stages_.size()) {
    stage.multiply({stage.spare, {-x.factor, x.vector}, {1, stage.b}}, queue);
    stage.restrict_to_next({stages_[depth + 1].b, {1, stage.spare}}, queue);
    Multiple correction = solve(depth + 1, queue);
    correction.factor *= stretch_of(hierarchy_, depth);
    advance(stage.prolong, correction, {});
  }
  smooth();
  return x;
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
