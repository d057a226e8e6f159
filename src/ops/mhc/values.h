// Values of any float dtype, read and written on the CPU in the type that sums are formed in.
#pragma once

#include "cpu/convert.h"

namespace rabbet::detail::RABBET_TARGET {

/// Returns `count` values from array[first] on. They are converted into `buffer`, unless they are
/// of type T already.
template <class T>
__attribute__((noinline)) const T* read_values(const void* array, DType dtype, int64_t first,
                                               int64_t count, T* buffer) {
  const void* from = static_cast<const char*>(array) + first * size_of(dtype);
  if constexpr (std::is_same_v<T, float>) {
    return as_floats(from, dtype, count, buffer);
  } else {
    if (dtype == DType::kFloat64) return static_cast<const double*>(from);
    for (int64_t i = 0; i < count; ++i) buffer[i] = static_cast<const float*>(from)[i];
    return buffer;
  }
}

template <class T>
__attribute__((noinline)) void write_values(const T* from, int64_t count, void* array, DType dtype,
                                            int64_t first) {
  void* to = static_cast<char*>(array) + first * size_of(dtype);
  if (dtype == kDTypeOf<T>) {
    std::memcpy(to, from, count * sizeof(T));
  } else if constexpr (std::is_same_v<T, float>) {
    store_floats(from, count, to, dtype);
  } else {
    for (int64_t i = 0; i < count; ++i) static_cast<float*>(to)[i] = static_cast<float>(from[i]);
  }
}

/// Like read_values, but zeros follow the values up to a whole number of vectors.
template <class T>
const T* read_vectors(const void* array, DType dtype, int64_t first, int64_t count, T* buffer) {
  const T* values = read_values(array, dtype, first, count, buffer);
  if (count % kLanes<T> == 0) return values;
  if (values != buffer) std::memcpy(buffer, values, count * sizeof(T));
  std::memset(buffer + count, 0, (round_up(count, kLanes<T>) - count) * sizeof(T));
  return buffer;
}

}  // namespace rabbet::detail::RABBET_TARGET
