// Steps that several operators are made of. Each takes its memory from a frame when it is made, and
// is run inside Frame::run.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/operands.h"

namespace rabbet::detail {

class Transposition {
 public:
  /// Without `out` or `source`, that result goes in the workspace.
  Transposition(Frame& frame, const Bsr& matrix, const std::optional<sparse::BsrView>& out,
                const std::optional<TensorView>& source);

  void run(const Queue& queue) const;
  [[nodiscard]] Bsr result() const;
  /// The block of the matrix that each block of the result came from.
  [[nodiscard]] const int32_t* sources() const { return structure_.sources; }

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
  /// Checks `grad_values`, and stages it as an output.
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
