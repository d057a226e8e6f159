// Sums, multiples and products of the matrices of sparse.h. Operands share their dtype and device,
// and arithmetic is in the type that from_triplets sums in, so integers wrap.
#pragma once

#include "rabbet/sparse.h"

namespace rabbet::sparse {

struct AddArgs {
  BsrView a;
  BsrView b;    ///< With a's grid and block shape.
  BsrView out;  ///< Likewise, with the room of a and b together, which must be below 2^31.
  bool subtracts = false;
  /// For assemble_backward. Its triplets are the room of a, and then that of b. Overwritten.
  std::optional<SummationMap> map = {};
};

[[nodiscard]] size_t add_workspace(const AddArgs& args);

/// out = a + b or a - b, on the union of their structures. A sum that cancels stays stored.
void add(const AddArgs& args, const Context& ctx);

struct AddValuesArgs {
  BsrView a;
  TensorView b;    ///< The values of a matrix with a's structure, shaped as a's.
  TensorView out;  ///< Likewise.
  bool subtracts = false;
};

[[nodiscard]] size_t add_values_workspace(const AddValuesArgs& args);

/// The values of add for two matrices of one structure, in one pass, with zeros past their number.
void add_values(const AddValuesArgs& args, const Context& ctx);

struct ScaleArgs {
  BsrView matrix;
  /// A number, or one element that is read on the device: of a float dtype for a float matrix, and
  /// int64 for an integer one, which takes no double either.
  std::variant<double, int64_t, TensorView> alpha;
  TensorView out;        ///< Like the matrix's values.
  bool divides = false;  ///< Only for a float matrix.
};

[[nodiscard]] size_t scale_workspace(const ScaleArgs& args);

/// out = the values of alpha * matrix, or of matrix / alpha, with zeros past their number.
void scale(const ScaleArgs& args, const Context& ctx);

struct CountProductArgs {
  BsrView a;
  BsrView b;           ///< Its grid's and its blocks' rows are as many as a's columns.
  TensorView offsets;  ///< (a.grid.rows + 1,) int32. Overwritten with those of a @ b.
};

[[nodiscard]] size_t count_product_workspace(const CountProductArgs& args);

/// The first half of a @ b: returns how many blocks the two structures allow. It waits for the
/// device, and throws ValueError on a stream that is being captured, or for 2^31 - 1 blocks or
/// more.
int64_t count_product(const CountProductArgs& args, const Context& ctx);

struct ProductArgs {
  BsrView a;
  BsrView b;
  /// Its offsets are an input, from count_product, and its room is at least what that returned.
  BsrView out;
};

/// In proportion to the operands and the result, whatever the number of terms.
[[nodiscard]] size_t product_workspace(const ProductArgs& args);

/// Writes the columns and the values of a @ b. Terms are summed in the order of the inner index.
void product(const ProductArgs& args, const Context& ctx);

struct ProductBackwardArgs {
  BsrView a;  ///< Of a float dtype.
  BsrView b;
  BsrView grad_out;                       ///< On the structure of a @ b.
  std::optional<TensorView> grad_a = {};  ///< Like a's values, or with more room. Overwritten.
  std::optional<TensorView> grad_b = {};  ///< Likewise for b.
};

[[nodiscard]] size_t product_backward_workspace(const ProductBackwardArgs& args);

/// grad_a = grad_out @ b^T and grad_b = a^T @ grad_out on the stored blocks, with zeros past their
/// number.
void product_backward(const ProductBackwardArgs& args, const Context& ctx);

}  // namespace rabbet::sparse
