// Sets of dtypes, and the step from a run-time DType to a C++ type.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <type_traits>

#include "rabbet/dtype.h"

namespace rabbet::detail {

class DTypeSet {
 public:
  constexpr DTypeSet(DType dtype) : bits_(1U << static_cast<int>(dtype)) {}

  [[nodiscard]] constexpr bool contains(DType dtype) const {
    return (bits_ & DTypeSet(dtype).bits_) != 0;
  }
  constexpr DTypeSet operator|(DTypeSet other) const {
    other.bits_ |= bits_;
    return other;
  }

 private:
  uint32_t bits_;
};

/// Writes the set as errors show it, such as "float16, bfloat16 or float32".
std::ostream& operator<<(std::ostream& stream, DTypeSet set);

inline constexpr int kDTypeCount = static_cast<int>(DType::kFloat8E4M3FN) + 1;
inline constexpr DTypeSet kFloats =
    DTypeSet(DType::kFloat16) | DType::kBFloat16 | DType::kFloat32 | DType::kFloat64;
inline constexpr DTypeSet kQuantized = DTypeSet(DType::kInt8) | DType::kFloat8E4M3FN;
inline constexpr DTypeSet kComplexes = DTypeSet(DType::kComplex64) | DType::kComplex128;
inline constexpr DTypeSet kSignedIntegers =
    DTypeSet(DType::kInt8) | DType::kInt16 | DType::kInt32 | DType::kInt64;
inline constexpr DTypeSet kUnsignedIntegers =
    DTypeSet(DType::kUInt8) | DType::kUInt16 | DType::kUInt32 | DType::kUInt64;

template <class T>
inline constexpr DType kDTypeOf = dtype_of<T>();

/// Calls function(T{}) for the T among Types that `dtype` names, if there is one.
template <class... Types, class Function>
void visit(DType dtype, const Function& function) {
  (void)((dtype == kDTypeOf<Types> && (function(Types{}), true)) || ...);
}

template <class... Types>
struct TypeList {};

template <class... Types, class Function>
void visit(TypeList<Types...> /*types*/, DType dtype, const Function& function) {
  visit<Types...>(dtype, function);
}

#ifdef __CUDACC__
/// The form of visit() that GPU code can call.
template <class... Types, class Function>
__device__ __forceinline__ void visit_on_device(TypeList<Types...>, DType dtype,
                                                const Function& function) {
  (void)((dtype == kDTypeOf<Types> && (function(Types{}), true)) || ...);
}
#endif

template <class Function>
void visit_float(DType dtype, const Function& function) {
  visit<Float16, BFloat16, float, double>(dtype, function);
}

/// Calls function(T{}) for the unsigned integer of 1, 2, 4 or 8 bytes.
template <class Function>
void visit_size(int64_t bytes, const Function& function) {
  switch (bytes) {
    case 1: return function(uint8_t{});
    case 2: return function(uint16_t{});
    case 4: return function(uint32_t{});
    default: return function(uint64_t{});
  }
}

/// Reads one element of any float dtype. It is for small inputs, such as scales, that are not worth
/// compiling a kernel once for each dtype.
template <class To>
RABBET_HOST_DEVICE To load_float(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kFloat32: return static_cast<To>(static_cast<const float*>(data)[index]);
    case DType::kFloat64: return static_cast<To>(static_cast<const double*>(data)[index]);
    case DType::kFloat16: return static_cast<float>(static_cast<const Float16*>(data)[index]);
    default: return static_cast<float>(static_cast<const BFloat16*>(data)[index]);
  }
}

}  // namespace rabbet::detail
