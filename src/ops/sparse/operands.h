// The checks and the staging that the sparse operators share.
#pragma once

#include <cstdint>
#include <optional>

#include "core/check.h"
#include "core/frame.h"
#include "ops/sparse/math.h"
#include "rabbet/sparse.h"

namespace rabbet::detail {

inline constexpr DTypeSet kSparseValues = kFloats | kSignedIntegers;

void check_grid(const Checker& check, sparse::Grid grid);

/// Checks an array (n,) of indices, and returns n.
int64_t check_indices(const Checker& check, const char* name, const TensorView& view,
                      DTypeSet dtypes = DType::kInt32);

/// Checks an array (room, br, bc), and returns its room.
int64_t check_blocks(const char* op, const Checker& check, const char* name, const TensorView& view,
                     DTypeSet dtypes);

/// `dtypes` are those that the values may have. Without them, a structure alone will do.
Checker check_matrix(const char* op, const sparse::BsrView& matrix, std::optional<DTypeSet> dtypes);

/// Checks two matrices, which must share their dtype and device.
Checker check_matrices(const char* op, const sparse::BsrView& a, const sparse::BsrView& b,
                       DTypeSet dtypes);

/// Checks a matrix of float32 or float64 whose grid and blocks are square.
Checker check_square_matrix(const char* op, const sparse::BsrView& matrix);

/// For `work` that waits for the device, which a graph cannot hold. `ctx` may be null.
void refuse_capture(const char* op, const char* work, const Context* ctx);

/// Checks a matrix that is to be written. It must have values, of the same dtype, just if there are
/// input values `like`.
void check_result(const char* op, const Checker& check, const sparse::BsrView& out, int64_t room,
                  const std::optional<TensorView>& like, const Dims& values_shape);

/// Checks a vector x, or several side by side, and returns the shape of matrix @ x.
Dims check_operand(const char* op, const Checker& check, const Bsr& matrix, const char* name,
                   const TensorView& x);

inline int64_t width_of(const TensorView& x) { return x.ndim() == 2 ? x.shape[1] : 1; }

inline const int32_t* index_input(Frame& frame, const TensorView& view) {
  return static_cast<const int32_t*>(frame.dense_input(view));
}

inline int32_t* index_output(Frame& frame, const TensorView& view) {
  return static_cast<int32_t*>(frame.dense_output(view));
}

inline void* optional_output(Frame& frame, const std::optional<TensorView>& view) {
  return view ? frame.dense_output(*view) : nullptr;
}

/// Room for `size` indices: in `view` if the caller asks for them, and otherwise in the workspace.
inline int32_t* index_output(Frame& frame, const std::optional<TensorView>& view, int64_t size) {
  return view ? index_output(frame, *view) : frame.take<int32_t>(size);
}

Bsr stage_matrix(Frame& frame, const sparse::BsrView& matrix);

}  // namespace rabbet::detail
