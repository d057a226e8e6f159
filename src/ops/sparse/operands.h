// The checks and the staging that the sparse operators share.
#pragma once

#include <cstdint>
#include <optional>

#include "core/check.h"
#include "core/frame.h"
#include "ops/sparse/kernels.h"
#include "rabbet/sparse.h"

namespace rabbet::detail {

inline constexpr DTypeSet kSparseValues = kFloats | kSignedIntegers;

void check_grid(const Checker& check, sparse::Grid grid);

/// Returns the length.
int64_t check_indices(const Checker& check, const char* name, const TensorView& view,
                      DTypeSet dtypes = DType::kInt32);

/// Checks an array (room, br, bc), and returns its room.
int64_t check_blocks(const char* op, const Checker& check, const char* name, const TensorView& view,
                     DTypeSet dtypes);

/// `dtypes` is absent where a structure alone will do.
Checker check_matrix(const char* op, const sparse::BsrView& matrix, std::optional<DTypeSet> dtypes);

/// `like` is the input whose values `out` must match, in dtype and in being there.
void check_result(const char* op, const Checker& check, const sparse::BsrView& out, int64_t room,
                  const std::optional<TensorView>& like, const Dims& values_shape);

inline const int32_t* index_input(Frame& frame, const TensorView& view) {
  return static_cast<const int32_t*>(frame.dense_input(view));
}

inline int32_t* index_output(Frame& frame, const TensorView& view) {
  return static_cast<int32_t*>(frame.dense_output(view));
}

inline void* optional_output(Frame& frame, const std::optional<TensorView>& view) {
  return view ? frame.dense_output(*view) : nullptr;
}

/// `size` indices, which go in the workspace unless the caller asks for them.
inline int32_t* index_output(Frame& frame, const std::optional<TensorView>& view, int64_t size) {
  return view ? index_output(frame, *view) : frame.take<int32_t>(size);
}

Bsr stage_matrix(Frame& frame, const sparse::BsrView& matrix);

// Each of these takes its memory from a frame when it is made, and is run inside Frame::run.

class Transposition {
 public:
  /// What is absent goes in the workspace.
  Transposition(Frame& frame, const Bsr& matrix, const std::optional<sparse::BsrView>& out,
                const std::optional<TensorView>& source);

  void run(const Queue& queue) const;
  [[nodiscard]] Bsr result() const;

 private:
  Bsr matrix_;
  int32_t* rows_;
  StructureProblem structure_;
  void* values_ = nullptr;
};

/// out = matrix^T @ x.
class TransposedProduct {
 public:
  TransposedProduct(Frame& frame, const Bsr& matrix, int64_t width)
      : transposition_(frame, matrix, {}, {}),
        plan_(frame, transposition_.result(), width),
        width_(width) {}

  void run(const void* x, void* out, const Queue& queue) const;

 private:
  Transposition transposition_;
  BsrProductPlan plan_;
  int64_t width_;
};

/// The gradient of a matrix's values: left @ right^T, or its negative, on the stored blocks.
class ValuesGradient {
 public:
  /// Checks `grad_values` too.
  ValuesGradient(const char* op, const Checker& check, Frame& frame, const Bsr& matrix,
                 const TensorView& grad_values);

  void run(const void* left, const void* right, int64_t width, bool negates,
           const Queue& queue) const;

 private:
  Bsr matrix_;
  int32_t* rows_;
  int64_t out_room_;
  void* out_;
};

}  // namespace rabbet::detail
