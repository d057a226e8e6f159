#pragma once

#include "core/dtypes.h"
#include "core/layout.h"

namespace rabbet::detail {

/// A value for each row or column: from memory, or `value` for all when there is none.
template <class T>
struct PerIndex {
  Strided values;
  T value;

  RABBET_HOST_DEVICE T operator[](int64_t index) const {
    if (values.data == nullptr) return value;
    if constexpr (std::is_same_v<T, float>) {
      return load_float<float>(values.data, values.dtype, index * values.stride);
    } else {
      return static_cast<const T*>(values.data)[index * values.stride];
    }
  }
};

}  // namespace rabbet::detail
