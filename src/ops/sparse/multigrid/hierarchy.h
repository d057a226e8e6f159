// The levels of a Multigrid.
//
// Each level's matrix A is stored as W A W^T, where W is the inverse of the Cholesky factor of A's
// diagonal blocks. Its own diagonal blocks are then identity. So float32 holds it whatever A's
// scale, and smoothing needs nothing but products with it. An unknown that is fixed, or on which A
// is not positive, has a row of zeros in W, and drops out.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "ops/sparse/for_each.h"
#include "rabbet/multigrid.h"

namespace rabbet::detail {

/// An array on the hierarchy's device.
template <class T>
using Owned = std::shared_ptr<T>;

/// A matrix with no spare room, and the memory that it lies in.
struct OwnedBsr : Bsr {
  Owned<void> memory[3];  ///< Of the offsets, the columns and the values.

  [[nodiscard]] Reals reals() const { return {values, dtype}; }
};

struct Level {
  OwnedBsr matrix{};  ///< In float32 or float16, as the two below are.
  double largest_eigenvalue = 1;

  // These lead to the next level, so the last has none.
  Owned<int32_t> aggregates;  ///< For each node, its node on the next level, or -1.
  OwnedBsr prolongation{};
  OwnedBsr restriction{};  ///< The transpose of the prolongation.

  /// Whether multiply_and_relax suits all three matrices. If not, they are float32.
  bool is_fused = false;

  /// The dense inverse, on a last level that is small enough. Otherwise that is only smoothed.
  Owned<double> inverse;

  [[nodiscard]] int64_t size() const { return matrix.grid_rows * matrix.block_rows; }
};

struct Hierarchy {
  Device device;
  DType dtype = DType::kFloat64;  ///< Of the matrix that it was made from.
  Owned<uint8_t> fixed;           ///< May be null.
  Owned<void> modes;              ///< As they were given, for an update. Null for the default.
  int64_t mode_count = 0;
  Owned<double> weights;  ///< W of the first level. The others' are part of the prolongations.
  std::vector<Level> levels;

  /// Throws unless `array` has this hierarchy's dtype and device, and `size` is its first level's.
  void check_fits(const char* op, const char* name, const TensorView& array, int64_t size) const;
};

/// Allocates for work on one queue.
class Memory {
 public:
  Memory(const Context& ctx, const Queue& queue, const sparse::Allocator& allocate)
      : ctx_(ctx), queue_(queue), allocate_(allocate) {}

  [[nodiscard]] const Queue& queue() const { return queue_; }

  template <class T>
  [[nodiscard]] Owned<T> take(int64_t count) const {
    return std::static_pointer_cast<T>(take_bytes(count * static_cast<int64_t>(sizeof(T))));
  }
  [[nodiscard]] Owned<void> take_bytes(int64_t bytes) const;
  /// A dense copy.
  [[nodiscard]] Owned<void> copy_of(const TensorView& view) const;

  /// Room for a matrix like `shape`, whose arrays are ignored.
  [[nodiscard]] OwnedBsr take_matrix(const Bsr& shape) const;
  /// Room for values of `dtype` on the same structure.
  [[nodiscard]] OwnedBsr take_values(OwnedBsr matrix, DType dtype) const;

  [[nodiscard]] TensorView view(const int32_t* indices, int64_t count) const {
    return {indices, {count}, ctx_.device};
  }
  [[nodiscard]] sparse::BsrView view(const Bsr& matrix) const;

  /// Calls size_or_run(null) for the size of a workspace, and then again with one.
  void with_workspace(FunctionRef<size_t(const Context*)> size_or_run) const;

  /// Runs an operator, with a workspace of its own.
  template <class Args, class Result>
  Result run(size_t (*workspace)(const Args&), Result (*function)(const Args&, const Context&),
             const std::type_identity_t<Args>& args) const {
    const size_t bytes = workspace(args);
    const Owned<void> scratch = take_bytes(static_cast<int64_t>(bytes));
    return function(args, {ctx_.device, ctx_.stream, scratch.get(), bytes});
  }

 private:
  Context ctx_;
  Queue queue_;
  const sparse::Allocator& allocate_;
};

namespace host {
/// restriction @ matrix @ prolongation, for scalars of float64, unless that has too many blocks.
std::optional<OwnedBsr> galerkin_product(const Bsr& restriction, const Bsr& matrix,
                                         const Bsr& prolongation, int64_t most_blocks,
                                         const Memory& memory);
}  // namespace host
namespace gpu {
Owned<void> allocate_on_device(size_t bytes);
}  // namespace gpu

/// Makes the weights and the levels; the rest must have been filled in. With `earlier`, which must
/// have the matrix's structure, its aggregates are kept. `matrix` must have no spare room.
void build_levels(Hierarchy& hierarchy, const Bsr& matrix, const Hierarchy* earlier,
                  const Memory& memory);

/// Rounds the levels' matrices to float16, unless the hierarchy would then need more steps.
void narrow_levels(Hierarchy& hierarchy, const Memory& memory);

}  // namespace rabbet::detail
