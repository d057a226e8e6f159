// The argument checks that operators share. Each throws with the operator's and argument's name.
#pragma once

#include <cstdint>
#include <iosfwd>

#include "core/dtypes.h"
#include "rabbet/tensor.h"

namespace rabbet::detail {

/// An argument, or with an index one element of a list: "tensors[3]".
struct ArgName {
  ArgName(const char* name, int64_t index = -1) : name(name), index(index) {}
  const char* name;
  int64_t index;
};
std::ostream& operator<<(std::ostream& stream, ArgName name);

/// Checks arguments against the first one's device, on behalf of one operator.
class Checker {
 public:
  Checker(const char* op, ArgName first_name, const TensorView& first)
      : op_(op), first_name_(first_name), device_(first.device) {}

  /// Throws unless the view is well formed, on the right device and of one of these dtypes.
  void input(ArgName name, const TensorView& view, DTypeSet dtypes) const;

  /// The same, and the view must have exactly this shape.
  void input(ArgName name, const TensorView& view, DTypeSet dtypes, const Dims& shape) const;

  /// Checks as input() does, and that no two elements share an address through a stride of 0.
  void output(ArgName name, const TensorView& view, DTypeSet dtypes, const Dims& shape) const;

  /// Throws unless the view has `least` to `most` axes. `form` is the expected shape as the error
  /// shows it, such as "(..., M, K)".
  void axes(ArgName name, const TensorView& view, int least, int most, const char* form) const;

  void one_element(ArgName name, const TensorView& view) const;

  /// Checks for one element that is also aligned, so that kernels can use it without a copy.
  void one_aligned_element(ArgName name, const TensorView& view) const;

  /// Throws unless a size or count that the caller passes as a number lies from `least` to `most`.
  void range(const char* name, int64_t value, int64_t least, int64_t most) const;

 private:
  const char* op_;
  ArgName first_name_;
  Device device_;
};

/// Checks that a is (..., M, K) and b is (K, N), and returns K.
int64_t check_factors(const char* op, const TensorView& a, const TensorView& b);

/// The size of the last axis, or of the one `back` places before it. It is 1 without such an axis.
inline int64_t last_size(const Dims& shape, int back = 0) {
  return shape.size() > back ? shape[shape.size() - 1 - back] : 1;
}

/// The shape without its last axis.
inline Dims leading(const Dims& shape) {
  return Dims(std::span(shape.begin(), shape.size() == 0 ? 0 : shape.size() - 1));
}

/// The shape with its last axis replaced.
inline Dims with_last(const Dims& shape, int64_t size) {
  Dims result = leading(shape);
  result.push_back(size);
  return result;
}

}  // namespace rabbet::detail
