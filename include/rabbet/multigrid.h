// Algebraic multigrid by smoothed aggregation: a preconditioner for the solvers of sparse.h, with
// which their steps hardly grow as a mesh is refined.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "rabbet/sparse.h"

namespace rabbet::detail {
struct Hierarchy;
const Hierarchy& hierarchy_of(const sparse::Multigrid& multigrid);
}  // namespace rabbet::detail

namespace rabbet::sparse {

/// Gives memory on the context's device, aligned to 16 bytes, or throws. Scratch memory is released
/// while work on it is still queued, so it may be reused only in the order of the context's stream.
/// Without an allocator, memory comes from operator new or cudaMalloc.
using Allocator = std::function<std::shared_ptr<void>(size_t bytes)>;

struct MultigridArgs {
  BsrView matrix;                        ///< As for cg.
  std::optional<TensorView> fixed = {};  ///< (size,) bool, as for cg.
  /// (size, m) of the matrix's dtype, with m from 1 to 64: vectors that the matrix nearly maps to
  /// 0. By default they are constant, one for each line of a block.
  std::optional<TensorView> modes = {};
};

/// It keeps no view of its arguments and never changes, so copies share their memory, and any
/// number of threads and streams may use it at once.
///
/// The sizes of its levels are not known beforehand. So unlike an operator it allocates, and needs
/// no workspace. Making one waits for the device, and throws ValueError on a stream that is being
/// captured. Equal inputs give equal bits.
class Multigrid {
 public:
  Multigrid(const MultigridArgs& args, const Context& ctx, const Allocator& allocate = {});

  /// One for new values, with the same `fixed`, modes and aggregates. Throws ValueError unless the
  /// matrix has the structure that this one's had.
  [[nodiscard]] Multigrid updated(const BsrView& matrix, const Context& ctx,
                                  const Allocator& allocate = {}) const;

  /// The size of each level in scalars, from the matrix's own down.
  [[nodiscard]] std::vector<int64_t> levels() const;

 private:
  friend const detail::Hierarchy& detail::hierarchy_of(const Multigrid& multigrid);

  std::shared_ptr<const detail::Hierarchy> hierarchy_;
};

struct CycleArgs {
  const Multigrid* multigrid;
  TensorView r;  ///< (size,) of the matrix's dtype.
  TensorView z;  ///< Like r. Overwritten.
};

[[nodiscard]] size_t cycle_workspace(const CycleArgs& args);

/// z = M r: one symmetric V-cycle from zero, which roughly solves matrix @ z = r. It runs in
/// float32, at any scale of the matrix and of r. On the fixed unknowns r is ignored and z is 0.
void cycle(const CycleArgs& args, const Context& ctx);

}  // namespace rabbet::sparse
