// The loop bodies of sums and multiples.
#pragma once

#include <cstdint>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

/// Lists a matrix's blocks as triplets. `rows` holds their rows already, and a spare one gets -1.
struct ListBlocks {
  Bsr matrix;
  int32_t* rows;
  int32_t* cols;

  RABBET_HOST_DEVICE void operator()(int64_t block, int32_t /*part*/) const {
    const bool real = block < matrix.offsets[matrix.grid_rows];
    if (!real) rows[block] = -1;
    cols[block] = real ? matrix.columns[block] : -1;
  }
};

/// An element of a sum. Each block has one or two sources, and those from a.room on are in b.
template <class T>
struct AddSources {
  Bsr a;
  const T* b;
  bool subtracts;
  const int32_t* count;
  const int32_t* source_offsets;
  const int32_t* sources;
  T* out;

  RABBET_HOST_DEVICE void operator()(int64_t block, int32_t element) const {
    if (block >= *count) return;
    const int64_t size = a.block_rows * a.block_cols;
    const auto term = [&](int64_t source) -> Sum<T> {
      if (source < a.room) {
        return static_cast<Sum<T>>(static_cast<const T*>(a.values)[source * size + element]);
      }
      const auto value = static_cast<Sum<T>>(b[(source - a.room) * size + element]);
      return subtracts ? -value : value;
    };
    const int32_t first = source_offsets[block];
    Sum<T> sum = term(sources[first]);
    if (source_offsets[block + 1] > first + 1) sum += term(sources[first + 1]);
    out[block * size + element] = static_cast<T>(sum);
  }
};

enum class Arithmetic : uint8_t { kAdd, kSubtract, kMultiply, kDivide };

/// The second operand is an array like the values for a sum, and otherwise a single factor.
struct ValuesProblem {
  Bsr matrix;
  Arithmetic arithmetic;
  void* out;
  const void* other = nullptr;  ///< If this is null, the factor is `real` or `integer`.
  DType other_dtype = DType::kFloat64;
  double real = 0;
  int64_t integer = 0;
};

template <class T>
struct MapValues : ValuesProblem {
  RABBET_HOST_DEVICE void operator()(int64_t i, int32_t /*part*/) const {
    Sum<T> result = 0;
    if (i < matrix.offsets[matrix.grid_rows] * matrix.block_rows * matrix.block_cols) {
      const auto value = static_cast<Sum<T>>(static_cast<const T*>(matrix.values)[i]);
      if (arithmetic == Arithmetic::kMultiply) {
        result = value * factor();
      } else if (arithmetic == Arithmetic::kDivide) {
        if constexpr (!std::is_integral_v<T>) result = value / factor();
      } else {
        const auto term = static_cast<Sum<T>>(static_cast<const T*>(other)[i]);
        result = arithmetic == Arithmetic::kAdd ? value + term : value - term;
      }
    }
    static_cast<T*>(out)[i] = static_cast<T>(result);
  }

  [[nodiscard]] RABBET_HOST_DEVICE Sum<T> factor() const {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<Sum<T>>(other == nullptr ? integer : *static_cast<const int64_t*>(other));
    } else {
      return other == nullptr ? static_cast<Sum<T>>(real)
                              : load_float<Sum<T>>(other, other_dtype, 0);
    }
  }
};

}  // namespace rabbet::detail
