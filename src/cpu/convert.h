// Converts runs of elements between float32 and the other float dtypes. A kernel converts a block
// at a time through a buffer that fits the L1 cache, and so need not be compiled once for each
// dtype.
#pragma once

#include "core/dtypes.h"
#include "cpu/simd.h"

namespace rabbet::detail::RABBET_TARGET {

/// Gives `count` elements of a float dtype as float32: `from` itself if it is that already, and
/// otherwise `buffer`, with the converted values.
inline const float* as_floats(const void* from, DType dtype, int64_t count, float* buffer) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(from);
  int64_t i = 0;
#ifdef __F16C__
  for (; dtype == DType::kFloat16 && i + 8 <= count; i += 8) {
    store(buffer + i, _mm256_cvtph_ps(load<__m128i>(static_cast<const Float16*>(from) + i)));
  }
#endif
  visit<Float16, BFloat16, double>(dtype, [&]<class T>(T) {
    const T* __restrict values = static_cast<const T*>(from);
    for (int64_t j = i; j < count; ++j) buffer[j] = static_cast<float>(values[j]);
  });
  return buffer;
}

/// Rounds `count` floats to a float dtype.
inline void store_floats(const float* from, int64_t count, void* to, DType dtype) {
  int64_t i = 0;
#ifdef __F16C__
  for (; dtype == DType::kFloat16 && i + 8 <= count; i += 8) {
    store(static_cast<Float16*>(to) + i,
          _mm256_cvtps_ph(load<__m256>(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  visit_float(dtype, [&]<class T>(T) {
    T* __restrict values = static_cast<T*>(to);
    for (int64_t j = i; j < count; ++j) values[j] = static_cast<T>(from[j]);
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
