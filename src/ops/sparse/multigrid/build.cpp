// Makes the levels of a Multigrid, in float64.
#include <cmath>
#include <utility>

#include "core/interrupt.h"
#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/arithmetic/product.h"
#include "ops/sparse/multigrid/aggregation.h"
#include "ops/sparse/multigrid/cycle_passes.h"
#include "ops/sparse/multigrid/hierarchy.h"
#include "ops/sparse/multigrid/transfer.h"
#include "ops/sparse/running_sums.h"
#include "ops/sparse/solve/vectors.h"
#include "rabbet/sparse_algebra.h"

namespace rabbet::detail {
namespace {

/// A level of up to this many scalars is inverted.
constexpr int64_t kMostDenseSize = 128;
constexpr size_t kMostLevels = 32;
/// For each block of a level, the most terms in its product with the prolongation, and the most
/// blocks on the next level. Meshes stay well below both.
constexpr int64_t kMostTerms = 32;
constexpr int64_t kMostGrowth = 2;
constexpr int kLanczosSteps = 10;
/// Flat hexahedra have false connections with a quarter of the true ones' strength, and cubes have
/// true ones with half.
constexpr float kStrongShare = 0.4F;
/// With several modes, the aggregates of the coarser levels must be larger to keep them sparse.
constexpr float kStrongShareOfCoarseBlocks = 0.2F;
/// Over the largest eigenvalue. It is a little more than the usual 4/3, since leaving out the weak
/// connections lowers that eigenvalue.
constexpr double kDamping = 1.5;
/// A mode adds nothing to an aggregate if the earlier ones leave less than this of its square.
constexpr double kLeastModeShare = 1e-10;
/// A coarse unknown's stiffness is at most about 1. Below this it is noise, as on a part that
/// nothing holds.
constexpr double kLeastCoarsePivot = 1e-13;

/// The largest eigenvalue of a symmetric tridiagonal matrix, by bisection.
double largest_eigenvalue(const std::vector<double>& diagonal, const std::vector<double>& beside) {
  double low = 1;
  double high = 1;
  for (size_t i = 0; i < diagonal.size(); ++i) high += std::abs(diagonal[i]) + 2 * beside[i];
  for (int halving = 0; halving < 40; ++halving) {
    const double middle = (low + high) / 2;
    double pivot = 1;
    for (size_t i = 0; i < diagonal.size() && pivot > 0; ++i) {
      pivot = middle - diagonal[i] - beside[i] * beside[i] / pivot;
    }
    (pivot > 0 ? high : low) = middle;
  }
  return high;
}

class Builder {
 public:
  Builder(Hierarchy& hierarchy, const Hierarchy* earlier, const Memory& memory)
      : hierarchy_(hierarchy),
        earlier_(earlier),
        memory_(memory),
        queue_(memory.queue()),
        mode_count_(static_cast<int32_t>(hierarchy.mode_count)),
        scratch_(memory.take<double>(kTotalsScratch)) {}

  void build(const Bsr& first) {
    OwnedBsr matrix{first, {}};
    if (earlier_ != nullptr) {
      adopt_structure(matrix, earlier_->levels[0].matrix);
    } else {
      const sparse::BsrView view = memory_.view(first);
      adopt_structure(matrix,
                      {first, {memory_.copy_of(view.offsets), memory_.copy_of(view.columns)}});
    }
    modes_used_ = static_cast<int32_t>(smaller<int64_t>(first.block_rows, mode_count_));
    hierarchy_.weights = add_level(matrix, {hierarchy_.modes.get(), hierarchy_.dtype});
    Interruption interruption;
    while (level().size() > kMostDenseSize) {
      interruption.throw_if_requested();
      estimate_largest_eigenvalue();
      if (!coarsen()) break;
    }
    if (level().size() <= kMostDenseSize) invert();
    for (Level& each : hierarchy_.levels) {
      each.is_fused =
          can_fuse(each.matrix) && can_fuse(each.prolongation) && can_fuse(each.restriction);
    }
  }

 private:
  Level& level() { return hierarchy_.levels.back(); }

  static void adopt_structure(OwnedBsr& matrix, const OwnedBsr& owner) {
    matrix.offsets = static_cast<const int32_t*>((matrix.memory[0] = owner.memory[0]).get());
    matrix.columns = static_cast<const int32_t*>((matrix.memory[1] = owner.memory[1]).get());
  }

  /// Room for the columns and the values of a matrix like `shape`.
  [[nodiscard]] OwnedBsr with_offsets(const Bsr& shape, const Owned<int32_t>& offsets) const {
    OwnedBsr result = memory_.take_values({shape, {}}, shape.dtype);
    adopt_structure(result, {shape, {offsets, memory_.take<int32_t>(shape.room)}});
    return result;
  }

  [[nodiscard]] Owned<int32_t> rows_of_blocks(const Bsr& matrix) const {
    Owned<int32_t> rows = memory_.take<int32_t>(matrix.room);
    RABBET_KERNEL(queue_.caps, label_items)(rows_of(matrix), rows.get(), queue_);
    return rows;
  }

  [[nodiscard]] bool can_fuse(const Bsr& matrix) const {
    if (larger(matrix.block_rows, matrix.block_cols) > kMostFusedSide) return false;
    if (matrix.room == 0) return true;
    const CountLongRows long_rows{matrix.offsets, 256 + 16 * matrix.room / matrix.grid_rows};
    return totals(queue_, matrix.grid_rows, 1, long_rows, scratch_.get())[0] == 0;
  }

  static double* float64_values(const OwnedBsr& matrix) {
    return static_cast<double*>(matrix.memory[2].get());
  }
  static float* float32_values(const OwnedBsr& matrix) {
    return static_cast<float*>(matrix.memory[2].get());
  }

  /// Scales a matrix and its modes, makes them the present level, and returns the weights.
  Owned<double> add_level(const OwnedBsr& matrix, Reals modes) {
    const bool is_first = hierarchy_.levels.empty();
    const int64_t nodes = matrix.grid_rows;
    const int64_t side = matrix.block_rows;
    Owned<double> weights = memory_.take<double>(nodes * side * side);
    for_each(queue_, nodes, 1,
             InvertFactors{matrix, is_first ? hierarchy_.fixed.get() : nullptr,
                           matrix.dtype == DType::kFloat32 ? 0x1p-22 : 0x1p-45,
                           is_first ? 0 : kLeastCoarsePivot, weights.get()});
    modes_ = memory_.take<double>(nodes * side * mode_count_);
    for_each(queue_, nodes, mode_count_,
             WeighModes{modes, side, mode_count_, weights.get(), modes_.get()});

    rows_ = rows_of_blocks(matrix);
    matrix_ = memory_.take_values(matrix, DType::kFloat64);
    hierarchy_.levels.emplace_back().matrix = memory_.take_values(matrix, DType::kFloat32);
    for_each(queue_, matrix.room, side,
             WeighBlocks{matrix, matrix.reals(), rows_.get(), weights.get(),
                         float64_values(matrix_), float32_values(level().matrix)});
    return weights;
  }

  /// By a few steps of Lanczos's method, which fall a little short.
  void estimate_largest_eigenvalue() {
    const int64_t size = level().size();
    const VectorSpace space{queue_, size, nullptr, scratch_.get()};
    const Owned<float> owned[3] = {memory_.take<float>(size), memory_.take<float>(size),
                                   memory_.take<float>(size)};
    Reals previous(owned[0].get(), DType::kFloat32);
    Reals present(owned[1].get(), DType::kFloat32);
    Reals next(owned[2].get(), DType::kFloat32);
    const auto view = [&](Reals vector) {
      return TensorView(vector.data, DType::kFloat32, {size}, hierarchy_.device);
    };
    space.combine(previous, {});
    space.fill_with_noise(present);
    double norm = std::sqrt(space.dot(present, present));
    std::vector<double> diagonal;
    std::vector<double> beside{0};
    for (int step = 0; step < kLanczosSteps && norm > 1e-4; ++step) {
      space.combine(present, {{1 / norm, present}});
      memory_.run(sparse::multiply_workspace, sparse::multiply,
                  {memory_.view(level().matrix), view(present), view(next)});
      diagonal.push_back(space.dot(present, next));
      space.combine(previous, {{1, next}, {-diagonal.back(), present}, {-beside.back(), previous}});
      std::swap(previous, present);
      beside.push_back(norm = std::sqrt(space.dot(present, present)));
    }
    level().largest_eigenvalue = largest_eigenvalue(diagonal, beside);
  }

  /// Adds the next level, unless there is nothing to gain by it.
  bool coarsen() {
    const size_t depth = hierarchy_.levels.size();
    if (depth == (earlier_ != nullptr ? earlier_->levels.size() : kMostLevels)) return false;
    const Owned<int32_t> neighbours = memory_.take<int32_t>(matrix_.room);
    Owned<float> strengths = list_neighbours(neighbours.get());
    int64_t count = 0;
    if (earlier_ != nullptr) {
      level().aggregates = earlier_->levels[depth - 1].aggregates;
      count = earlier_->levels[depth].matrix.grid_rows;
    } else {
      count = aggregate(neighbours.get(), strengths.get());
      if (count == 0 || count == matrix_.grid_rows) return false;
    }
    strengths.reset();
    int32_t* targets = neighbours.get();
    const auto aim = [&](const int32_t* at) {
      for_each(queue_, matrix_.room, 1,
               AimAtAggregates{rows_.get(), level().aggregates.get(), at, targets});
    };
    aim(neighbours.get());
    if (add_coarse_level(targets, count)) return true;
    // In a graph that is no mesh, a few steps reach most nodes, and smoothing makes the next level
    // dense. With every connection taken as weak, it has no more blocks than this one.
    aim(rows_.get());
    return add_coarse_level(targets, count);
  }

  /// Returns the strength of each block.
  Owned<float> list_neighbours(int32_t* neighbours) {
    const int64_t nodes = matrix_.grid_rows;
    const bool is_coarse_blocks = hierarchy_.levels.size() > 1 && mode_count_ > 1;
    const Owned<double> inverse_norms = memory_.take<double>(nodes);
    const Owned<float> strongest = memory_.take<float>(nodes);
    Owned<float> strengths = memory_.take<float>(matrix_.room);
    for_each(queue_, nodes, 1,
             MeasureModes{modes_.get(), matrix_.block_rows, mode_count_, modes_used_,
                          inverse_norms.get()});
    for_each(queue_, matrix_.room, 1,
             MeasureStrength{level().matrix, rows_.get(), modes_.get(), mode_count_, modes_used_,
                             inverse_norms.get(), strengths.get()});
    for_each(queue_, nodes, 1, FindStrongest{matrix_.offsets, strengths.get(), strongest.get()});
    for_each(
        queue_, matrix_.room, 1,
        ListNeighbours{rows_.get(), matrix_.columns, strengths.get(), strongest.get(),
                       is_coarse_blocks ? kStrongShareOfCoarseBlocks : kStrongShare, neighbours});
    return strengths;
  }

  /// Fills in the level's aggregates, and returns their number.
  int64_t aggregate(const int32_t* neighbours, const float* strengths) {
    const int64_t nodes = matrix_.grid_rows;
    const Owned<uint32_t> ranks = memory_.take<uint32_t>(2 * nodes);
    const Election election{matrix_.offsets, neighbours, ranks.get(), ranks.get() + nodes};
    for_each(queue_, nodes, 1, Nominate{election});
    if (queue_.caps.cuda) {
      do {
        for_each(queue_, nodes, 1, SpreadRanks{election});
      } while (totals(queue_, nodes, 1, Decide{election}, scratch_.get())[0] > 0);
    } else {
      elect_in_order(election, nodes);
    }

    const Owned<int32_t> numbers =
        memory_.take<int32_t>(nodes + 1 + running_sums_scratch(nodes + 1));
    for_each(queue_, nodes + 1, 1, FlagRoots{ranks.get(), nodes, numbers.get()});
    running_sums(queue_, numbers.get(), nodes + 1, numbers.get() + nodes + 1);
    const Owned<int32_t> nearest = memory_.take<int32_t>(nodes);
    level().aggregates = memory_.take<int32_t>(nodes);
    for_each(queue_, nodes, 1,
             JoinAggregate{matrix_.offsets, neighbours, strengths, ranks.get(), numbers.get(),
                           nearest.get()});
    for_each(queue_, nodes, 1,
             JoinAggregate{matrix_.offsets, neighbours, strengths, nullptr, nearest.get(),
                           level().aggregates.get()});
    return read_back(queue_, numbers.get() + nodes, 1)[0];
  }

  /// The smoothed modes on each of `count` aggregates, not yet orthonormal. Block i of the matrix
  /// adds to the aggregate that targets[i] names.
  OwnedBsr smooth_modes(const int32_t* targets, int64_t count) {
    const int64_t nodes = matrix_.grid_rows;
    // A row of the result lists the aggregates that its blocks aim at, which is a product's
    // structure.
    const Owned<int32_t> list = memory_.take<int32_t>(count + 2);
    for_each(queue_, count + 2, 1, ListTargets{list.get()});
    const Owned<int32_t> offsets = memory_.take<int32_t>(nodes + 1);
    const Owned<int32_t> scratch =
        memory_.take<int32_t>(nodes + 1 + running_sums_scratch(nodes + 1));
    ProductProblem structure{{nodes, count + 1, matrix_.room, matrix_.offsets, targets},
                             {count + 1, count, count, list.get(), list.get() + 1},
                             offsets.get()};
    structure.long_rows = scratch.get();
    const int64_t blocks = count_columns(structure, scratch.get() + nodes + 1, queue_);
    OwnedBsr result = with_offsets({nodes, count, blocks, nullptr, nullptr, nullptr,
                                    DType::kFloat64, matrix_.block_rows, mode_count_},
                                   offsets);
    structure.columns = static_cast<int32_t*>(result.memory[1].get());
    find_columns(structure, queue_);
    const SmoothModes pass{matrix_,
                           result,
                           targets,
                           level().aggregates.get(),
                           modes_.get(),
                           kDamping / level().largest_eigenvalue,
                           float64_values(result)};
    for_each(queue_, nodes, pass.parts(queue_), pass);
    return result;
  }

  /// Returns false, and adds nothing, if the level would have too many blocks.
  bool add_coarse_level(const int32_t* targets, int64_t count) {
    const OwnedBsr prolongation = smooth_modes(targets, count);
    const CountTerms terms{matrix_.offsets, prolongation.offsets};
    if (totals(queue_, matrix_.grid_rows, 1, terms, scratch_.get())[0] >
        static_cast<double>(kMostTerms * matrix_.room))
      return false;
    const int64_t blocks = prolongation.room;
    const int64_t side = prolongation.block_rows;
    const OwnedBsr restriction =
        memory_.take_matrix({count, prolongation.grid_rows, blocks, nullptr, nullptr, nullptr,
                             DType::kFloat64, mode_count_, side});
    const Owned<int32_t> sources = memory_.take<int32_t>(blocks);
    const auto structure = [&](Bsr matrix) {
      matrix.values = nullptr;
      return memory_.view(matrix);
    };
    memory_.run(
        sparse::transpose_workspace, sparse::transpose,
        {structure(prolongation), structure(restriction), memory_.view(sources.get(), blocks)});
    const auto transpose_values = [&](const OwnedBsr& from, const OwnedBsr& to) {
      RABBET_KERNEL(queue_.caps, copy_blocks)({{nullptr, blocks, nullptr, blocks},
                                               sources.get(),
                                               from.values,
                                               to.memory[2].get(),
                                               from.dtype,
                                               side,
                                               mode_count_},
                                              true, queue_);
    };

    const Owned<double> coarse_modes = orthonormalize(prolongation, restriction);
    transpose_values(prolongation, restriction);
    const std::optional<OwnedBsr> coarse = galerkin_product(restriction, prolongation);
    if (!coarse) return false;
    const Owned<double> weights = add_level(*coarse, {coarse_modes.get(), DType::kFloat64});

    Level& fine = hierarchy_.levels[hierarchy_.levels.size() - 2];
    fine.prolongation = memory_.take_values(prolongation, DType::kFloat32);
    fine.restriction = memory_.take_values(restriction, DType::kFloat32);
    for_each(queue_, blocks, side,
             WeighBlocks{prolongation, prolongation.reals(), nullptr, weights.get(), nullptr,
                         float32_values(fine.prolongation)});
    transpose_values(fine.prolongation, fine.restriction);
    return true;
  }

  /// Changes the prolongation to a basis in which each aggregate's modes are orthonormal, and
  /// returns the modes of the next level.
  Owned<double> orthonormalize(const OwnedBsr& prolongation, const Bsr& restriction) {
    const int64_t count = restriction.grid_rows;
    const int64_t size = int64_t{mode_count_} * mode_count_;
    const Owned<double> overlaps = memory_.take<double>(count * size);
    const Owned<double> weights = memory_.take<double>(count * size);
    Owned<double> coarse_modes = memory_.take<double>(count * size);
    for_each(queue_, count, size,
             OverlapModes{restriction, level().aggregates.get(), modes_.get(), overlaps.get()});
    const Bsr list{count,          count,           count,       nullptr,    nullptr,
                   overlaps.get(), DType::kFloat64, mode_count_, mode_count_};
    for_each(queue_, count, 1, InvertFactors{list, nullptr, kLeastModeShare, 0, weights.get()});
    for_each(queue_, count, size,
             CoarsenModes{weights.get(), overlaps.get(), mode_count_, coarse_modes.get()});
    for_each(queue_, prolongation.room, prolongation.block_rows,
             WeighBlocks{prolongation, prolongation.reals(), nullptr, weights.get(),
                         float64_values(prolongation), nullptr});
    return coarse_modes;
  }

  [[nodiscard]] std::optional<OwnedBsr> galerkin_product(const Bsr& restriction,
                                                         const Bsr& prolongation) const {
    const int64_t most_blocks = kMostGrowth * matrix_.room;
    if (!queue_.caps.cuda && matrix_.block_rows * mode_count_ == 1) {
      return host::galerkin_product(restriction, matrix_, prolongation, most_blocks, memory_);
    }
    const std::optional<OwnedBsr> half = product(matrix_, prolongation, INT32_MAX);
    return half ? product(restriction, *half, most_blocks) : half;
  }

  [[nodiscard]] std::optional<OwnedBsr> product(const Bsr& a, const Bsr& b,
                                                int64_t most_blocks) const {
    const Owned<int32_t> offsets = memory_.take<int32_t>(a.grid_rows + 1);
    const int64_t blocks = memory_.run(
        sparse::count_product_workspace, sparse::count_product,
        {memory_.view(a), memory_.view(b), memory_.view(offsets.get(), a.grid_rows + 1)});
    if (blocks > most_blocks) return {};
    const Bsr shape{a.grid_rows, b.grid_cols, blocks,       nullptr,     nullptr,
                    nullptr,     a.dtype,     a.block_rows, b.block_cols};
    OwnedBsr result = with_offsets(shape, offsets);
    memory_.run(sparse::product_workspace, sparse::product,
                {memory_.view(a), memory_.view(b), memory_.view(result)});
    return result;
  }

  void invert() {
    const int64_t size = level().size();
    Owned<double> before = memory_.take<double>(size * size);
    Owned<double> after = memory_.take<double>(size * size);
    if (size > 0) RABBET_KERNEL(queue_.caps, to_dense)(matrix_, before.get(), queue_);
    for (int64_t k = 0; k < size; ++k) {
      for_each(queue_, size, size, Eliminate{before.get(), after.get(), size, k});
      std::swap(before, after);
    }
    level().inverse = before;
  }

  Hierarchy& hierarchy_;
  const Hierarchy* earlier_;
  const Memory& memory_;
  Queue queue_;
  int32_t mode_count_;
  int32_t modes_used_ = 0;  ///< For the strengths. In elasticity these are the translations.
  Owned<double> scratch_;   ///< For totals().

  // The present level, scaled.
  OwnedBsr matrix_{};
  Owned<int32_t> rows_;  ///< Of its blocks.
  Owned<double> modes_;  ///< (size, mode_count_)
};

}  // namespace

void build_levels(Hierarchy& hierarchy, const Bsr& matrix, const Hierarchy* earlier,
                  const Memory& memory) {
  Builder(hierarchy, earlier, memory).build(matrix);
  narrow_levels(hierarchy, memory);
}

}  // namespace rabbet::detail
