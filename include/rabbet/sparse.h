// Block-sparse (BSR) matrices: assembly from triplets, transpose, product, solving, and gradients.
// The rules that every operator keeps are in tensor.h.
//
// The number of blocks is known only on the device, as the last of the offsets. Outputs therefore
// have room for the most that there can be, and what lies past that count is unspecified.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <variant>

#include "rabbet/tensor.h"

namespace rabbet::sparse {

/// A matrix's size in blocks; each is below 2^31.
struct Grid {
  int64_t rows;
  int64_t cols;
};

/// As an input it must hold a structure that rabbet made, or one as valid: offsets and columns are
/// not checked. `room` is at least the number of blocks, and below 2^31.
struct BsrView {
  Grid grid;
  TensorView offsets;  ///< (grid.rows + 1,) int32: row r has blocks offsets[r] to offsets[r + 1].
  TensorView columns;  ///< (room,) int32; sorted and unique within a row.
  /// (room, br, bc) of a float or signed integer dtype. Absent for a structure alone.
  std::optional<TensorView> values = {};
};

/// The places of n triplets, n < 2^31. One with a negative index, or one past the grid, is skipped.
struct Triplets {
  TensorView rows;  ///< (n,) of any integer dtype.
  TensorView cols;  ///< (n,) of any integer dtype.
  /// Only this many are real: a number, or one integer element that is read on the device.
  /// Clamped to 0..n.
  std::optional<std::variant<int64_t, TensorView>> count = {};
  /// Of the same grid. Only the triplets that fall on one of its blocks are kept.
  std::optional<BsrView> mask = {};
  /// An output of one int32: the position of the first real triplet past the grid, or -1.
  std::optional<TensorView> first_outside = {};
};

/// Block i is the sum of the triplets sources[source_offsets[i] : source_offsets[i + 1]].
struct SummationMap {
  TensorView source_offsets;  ///< (room + 1,) int32.
  TensorView sources;         ///< (n,) int32, ascending within a block.
};

struct FromTripletsArgs {
  Triplets triplets;
  /// (n,) or (n, br, bc), of out's dtype. Given exactly when out has values.
  std::optional<TensorView> values;
  BsrView out;               ///< With room for n blocks.
  bool prune_zeros = false;  ///< Skip triplets whose block is all 0 or -0.0.
  /// With room for n blocks. Overwritten, for assemble_backward.
  std::optional<SummationMap> map = {};
};

/// At most 29 bytes a triplet and 5 a row, and a few kilobytes. Indices that are not int32 or int64
/// take 8 bytes more each.
[[nodiscard]] size_t from_triplets_workspace(const FromTripletsArgs& args);

/// Sums the triplets of each block in input order, in float32 for 16-bit floats and otherwise in
/// their own type (integers wrap). A block of more than 1,024 triplets is summed as 256 interleaved
/// partial sums, which are then added in order. Every device and thread count gives the same bits.
void from_triplets(const FromTripletsArgs& args, const Context& ctx);

struct PlanArgs {
  Triplets triplets;
  BsrView out;       ///< With room for n blocks, and no values.
  SummationMap map;  ///< With room for n blocks. Overwritten.
};

[[nodiscard]] size_t plan_workspace(const PlanArgs& args);

/// The sorting half of from_triplets, for a structure that many sets of values will share.
void plan(const PlanArgs& args, const Context& ctx);

struct PlanElementsArgs {
  TensorView cells;  ///< (E, k) integers: each element's nodes. k > 0 and n = E k k < 2^31.
  BsrView out;       ///< On the grid (nodes, nodes), with room for n blocks, and no values.
  SummationMap map;  ///< With room for n blocks. Overwritten.
};

/// At most 21 bytes a triplet and 5 a node, and a few kilobytes.
[[nodiscard]] size_t plan_elements_workspace(const PlanElementsArgs& args);

/// What plan gives for the triplets (cells[e, i], cells[e, j]), in the order e, i, j.
void plan_elements(const PlanElementsArgs& args, const Context& ctx);

struct AssembleArgs {
  TensorView offsets;  ///< From plan.
  SummationMap map;    ///< From plan. source_offsets may be cut to the blocks that there are.
  TensorView values;   ///< (n,) or (n, br, bc).
  TensorView out;      ///< (room, br, bc) of the same dtype; room is at least the number of blocks.
  /// The k of plan_elements. With it, values may also be (E, k, k) or (E, k, k, br, bc).
  int64_t element_nodes = 0;
};

/// 0 when the tensors are dense and row-major.
[[nodiscard]] size_t assemble_workspace(const AssembleArgs& args);

/// The summing half of from_triplets: one pass, with the same bits.
void assemble(const AssembleArgs& args, const Context& ctx);

struct AssembleBackwardArgs {
  TensorView offsets;   ///< From plan, plan_elements or from_triplets.
  SummationMap map;     ///< From the same call.
  TensorView grad_out;  ///< (room, br, bc) of a float dtype; room is at least the number of blocks.
  TensorView grad_values;  ///< (n, br, bc) of the same dtype. Overwritten.
};

[[nodiscard]] size_t assemble_backward_workspace(const AssembleBackwardArgs& args);

/// The gradient of assemble and of from_triplets: each triplet gets that of the block it went to,
/// and one that was skipped or pruned gets zeros.
void assemble_backward(const AssembleBackwardArgs& args, const Context& ctx);

struct TransposeArgs {
  BsrView matrix;
  BsrView out;  ///< With the grid and the block shape swapped, and the same room.
  /// (room,) int32. Overwritten with the block of `matrix` that each block of `out` came from.
  std::optional<TensorView> source = {};
};

[[nodiscard]] size_t transpose_workspace(const TransposeArgs& args);

/// Transposes the grid and each block. Values keep their bits.
void transpose(const TransposeArgs& args, const Context& ctx);

struct TransposeBackwardArgs {
  TensorView offsets;      ///< Of the transposed matrix.
  TensorView source;       ///< (room,), from transpose.
  TensorView grad_out;     ///< (room, bc, br) of a float dtype.
  TensorView grad_values;  ///< (room or more, br, bc) of the same dtype. Overwritten.
};

[[nodiscard]] size_t transpose_backward_workspace(const TransposeBackwardArgs& args);

/// grad_values[source[i]] = grad_out[i]^T, with zeros past the number of blocks.
void transpose_backward(const TransposeBackwardArgs& args, const Context& ctx);

struct MultiplyArgs {
  BsrView matrix;
  TensorView x;    ///< (grid.cols * bc,) or (grid.cols * bc, r), of the matrix's dtype.
  TensorView out;  ///< (grid.rows * br,) or (grid.rows * br, r), of the same.
};

[[nodiscard]] size_t multiply_workspace(const MultiplyArgs& args);

/// out = matrix @ x, summed in the type that from_triplets sums in. The order of a sum is fixed,
/// but differs between devices.
void multiply(const MultiplyArgs& args, const Context& ctx);

struct MultiplyBackwardArgs {
  BsrView matrix;                              ///< Of a float dtype.
  TensorView x;                                ///< The x of multiply.
  TensorView grad_out;                         ///< Like multiply's out.
  std::optional<TensorView> grad_values = {};  ///< (room or more, br, bc). Overwritten.
  std::optional<TensorView> grad_x = {};       ///< Like x. Overwritten.
};

/// With grad_x, this includes a transposed copy of the matrix.
[[nodiscard]] size_t multiply_backward_workspace(const MultiplyBackwardArgs& args);

/// grad_values = grad_out @ x^T on the stored blocks, with zeros past their number, and
/// grad_x = matrix^T @ grad_out. Sums are as in multiply.
void multiply_backward(const MultiplyBackwardArgs& args, const Context& ctx);

struct DiagonalBlocksArgs {
  BsrView matrix;
  TensorView out;  ///< (grid.rows, br, bc) of the matrix's dtype.
};

[[nodiscard]] size_t diagonal_blocks_workspace(const DiagonalBlocksArgs& args);

/// out[r] = the block at (r, r), or zeros where there is none.
void diagonal_blocks(const DiagonalBlocksArgs& args, const Context& ctx);

struct ToDenseArgs {
  BsrView matrix;
  TensorView out;  ///< (grid.rows * br, grid.cols * bc) of the matrix's dtype.
};

[[nodiscard]] size_t to_dense_workspace(const ToDenseArgs& args);

/// Writes the stored blocks, and zeros everywhere else.
void to_dense(const ToDenseArgs& args, const Context& ctx);

class Multigrid;  // In multigrid.h.

/// Under block Jacobi, a diagonal block counts as identity if it is missing or singular, and for cg
/// also if it is not positive definite.
enum class Preconditioner : uint8_t { kNone, kBlockJacobi };

struct CgOptions {
  double rtol = 1e-6;  ///< The bound on the residual is max(rtol * |b|, atol).
  double atol = 0;
  std::optional<int64_t> maxiter = {};  ///< Ten times the size by default.
  /// (size,) bool: the unknowns that keep their value in x0. b and every norm are then those of the
  /// system that is left for the others.
  std::optional<TensorView> fixed = {};
  Preconditioner preconditioner = Preconditioner::kBlockJacobi;
  /// Takes the place of `preconditioner`. It must have been made with the same `fixed`.
  const Multigrid* multigrid = nullptr;
  /// Takes the place of both. It queues z = M r on the context's stream, where both vectors are
  /// dense. r is 0 on the fixed unknowns, and z is ignored there. The context has no workspace.
  std::function<void(const TensorView& r, const TensorView& z, const Context& ctx)> precondition =
      {};
  int64_t restart = 30;  ///< For gmres: the most steps between restarts.
};

struct CgArgs {
  /// Of float32 or float64, with a square grid and square blocks. For cg it is symmetric positive
  /// definite.
  BsrView matrix;
  TensorView b;                       ///< (size,) or (size, r), of the matrix's dtype.
  TensorView x;                       ///< Like b. Overwritten.
  std::optional<TensorView> x0 = {};  ///< Like b; zeros by default.
  CgOptions options = {};
};

enum class CgStop : uint8_t {
  kConverged,
  kMaxiter,
  kBreakdown,  ///< A divisor, such as p . A p, was unusable, or a value was not finite.
  kStalled,    ///< Rounding, or too short a restart, keeps the residual above the bound.
  /// Among the free unknowns the matrix differs from its transpose, by more than rounding.
  kNotSymmetric,
  /// The bound is met only because a few very stiff equations, such as penalties, inflate |b|.
  kPenalties,
};

/// Each column of b is solved for as if it were alone. The numbers are then the largest of any
/// column, and `stop` is that of the first which failed.
struct CgResult {
  int64_t iterations = 0;
  double residual = 0;    ///< The true |b - A x| of the x returned, worked out in float64.
  bool converged = true;  ///< Whether `stop` is kConverged. If so, that is within the bound.
  CgStop stop = CgStop::kConverged;
  double b_norm = 0;
};

/// About twelve vectors, and 12 or 16 bytes for each element of the diagonal blocks.
[[nodiscard]] size_t cg_workspace(const CgArgs& args);

/// Solves matrix @ x = b by conjugate gradients.
///
/// It stops at the step where the recurrence meets the bound. If the true residual does not, it
/// starts again from there for as long as that helps. It also goes on if the equations, each
/// divided by its diagonal entry, miss even the square root of rtol, as with penalties. A matrix
/// that is not symmetric ends the solve once a few hundred steps have not helped.
///
/// A solve that fails returns the x of the smallest residual that it passed. But while the error is
/// still falling, as when maxiter cuts a sound solve short, it returns the last x.
///
/// b = 0 gives x = 0 in no steps, and the size of b causes no overflow or underflow. The thread
/// count changes no bit; the device may.
///
/// Unlike the other operators it waits for the device, every few dozen steps, or every step with
/// `multigrid` or `precondition`, and throws ValueError on a stream that is being captured.
CgResult cg(const CgArgs& args, const Context& ctx);

struct CgBackwardArgs {
  BsrView matrix;                              ///< The matrix of cg.
  TensorView x;                                ///< The solution.
  TensorView grad_x;                           ///< Like x.
  TensorView grad_b;                           ///< Like x. Overwritten.
  std::optional<TensorView> grad_values = {};  ///< (room or more, br, bc). Overwritten.
  std::optional<TensorView> grad_x0 = {};      ///< Like x. Overwritten.
  CgOptions options = {};  ///< With cg's `fixed`. The tolerances are for the adjoint system.
};

/// With grad_x0 and `fixed`, this includes a transposed copy of the matrix.
[[nodiscard]] size_t cg_backward_workspace(const CgBackwardArgs& args);

/// Solves matrix @ grad_b = grad_x as cg does, with the fixed unknowns at 0, and returns that
/// solve's result. Then grad_values = -grad_b @ x^T on the stored blocks, with zeros past their
/// number, and grad_x0 = grad_x - matrix^T @ grad_b on the fixed unknowns, with zeros elsewhere.
/// These are wrong unless the matrix is symmetric, so any other gives kNotSymmetric.
CgResult cg_backward(const CgBackwardArgs& args, const Context& ctx);

[[nodiscard]] size_t bicgstab_workspace(const CgArgs& args);

/// As cg, for a matrix that need not be symmetric, by stabilised biconjugate gradients. A step has
/// two products, and waits for the device. A solve that fails returns the best x that it passed.
CgResult bicgstab(const CgArgs& args, const Context& ctx);

/// This includes `restart` vectors, or twice as many with `multigrid` or `precondition`.
[[nodiscard]] size_t gmres_workspace(const CgArgs& args);

/// The same by restarted GMRES, preconditioned from the right. It counts inner steps, and goes on
/// for as long as a restart lowers the residual by a thousandth.
CgResult gmres(const CgArgs& args, const Context& ctx);

/// These include a transposed copy of the matrix.
[[nodiscard]] size_t bicgstab_backward_workspace(const CgBackwardArgs& args);
[[nodiscard]] size_t gmres_backward_workspace(const CgBackwardArgs& args);

/// As cg_backward, but they solve matrix^T @ grad_b = grad_x, so any matrix will do.
CgResult bicgstab_backward(const CgBackwardArgs& args, const Context& ctx);
CgResult gmres_backward(const CgBackwardArgs& args, const Context& ctx);

}  // namespace rabbet::sparse
