#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/layout.h"
#include "core/multi_tensor.h"

namespace rabbet::detail {

enum class ListOp : uint8_t {
  kAddScalar,
  kMulScalar,
  kDivScalar,
  kAdd,
  kMul,
  kDiv,
  kLerp,
  kAddcmul,
  kAddcdiv,
  kCopy,
  kZero,
  kSqrt,
  kClamp,
  kClip,
};

struct ListProblem {
  ListOp op;
  /// Tensor i's scalar is factor * numbers[i * numbers_stride], times device_scalar if there is
  /// one.
  const Complex<double>* numbers = nullptr;
  int64_t numbers_stride = 0;
  Complex<double> factor = {1, 0};
  Strided device_scalar = {};
  double low = 0;   ///< The lower bound, for kClamp.
  double high = 0;  ///< The upper bound for kClamp, and max_norm for kClip.
};

enum class NormOrder : uint8_t { kOne, kTwo, kInfinity };

struct NormProblem {
  NormOrder order;
  double* partials;  ///< One for each chunk.
  double* sums;      ///< For each tensor: the norm, or for kTwo its square.
  int64_t count;
  void* out;
  DType out_dtype;
  bool total;            ///< `out` is one norm of all the tensors, and not one for each.
  Strided divisor = {};  ///< Divides each norm, unless its data is null.
};

RABBET_DECLARE_KERNELS(void update_lists(const ListProblem& problem, const TypedBatch& batch,
                                         const Queue& queue);
                       void sum_lists(const NormProblem& problem, const TypedBatch& batch,
                                      const Queue& queue);
                       void finish_norms(const NormProblem& problem, const Queue& queue);)

}  // namespace rabbet::detail
