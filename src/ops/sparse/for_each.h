// Loops whose body is written once, for the CPU and the GPU.
//
// The body is a struct of pointers and sizes with an operator()(item, part). A .cu file names it in
// RABBET_FOR_EACH or RABBET_TOTALS of for_each.cuh, which compiles it for the GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "core/backend.h"
#include "ops/sparse/math.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail {

#ifdef RABBET_WITH_CUDA
inline constexpr bool kBuiltForCuda = true;
#else
inline constexpr bool kBuiltForCuda = false;
#endif

/// totals() forms up to kMostTotals sums at once, each in pieces whose bounds depend on the count.
inline constexpr int64_t kMostTotals = 32;
inline constexpr int64_t kMostPieces = 512;
inline constexpr int64_t kTotalsScratch = kMostTotals * kMostPieces;

namespace gpu {
template <class Body>
void for_each(const Queue& queue, int64_t count, int32_t parts, const Body& body);
template <class Body>
void sum_pieces(const Queue& queue, int64_t count, int32_t sums, int32_t pieces, const Body& body,
                double* out);
void read_back(const Queue& queue, void* to, const void* from, int64_t bytes);
}  // namespace gpu

/// Calls body(item, part) for each of `count` items and each of its `parts`, in any order.
template <class Body>
void for_each(const Queue& queue, int64_t count, int64_t parts, const Body& body) {
  if constexpr (kBuiltForCuda) {
    if (queue.caps.cuda) return gpu::for_each(queue, count, static_cast<int32_t>(parts), body);
  }
  constexpr int64_t kGrainCalls = 1 << 13;
  parallel_for(count, ceil_div(kGrainCalls, parts), [&](int64_t begin, int64_t end) {
    // No store can alias a local copy, so its members stay in registers.
    const Body own = body;
    if (parts == 1) {
      for (int64_t item = begin; item < end; ++item) own(item, 0);
      return;
    }
    for (int64_t item = begin; item < end; ++item) {
      for (int32_t part = 0; part < parts; ++part) own(item, part);
    }
  });
}

/// A copy on the host. Waits for the device.
template <class T>
std::vector<T> read_back(const Queue& queue, const T* from, int64_t count) {
  if constexpr (kBuiltForCuda) {
    if (queue.caps.cuda) {
      std::vector<T> values(count);
      gpu::read_back(queue, values.data(), from, count * static_cast<int64_t>(sizeof(T)));
      return values;
    }
  }
  return {from, from + count};
}

/// For each of `sums`, the total of body(item, sum) over the items, added in a fixed order. Waits
/// for the device. `scratch` has kTotalsScratch elements.
template <class Body>
std::vector<double> totals(const Queue& queue, int64_t count, int32_t sums, const Body& body,
                           double* scratch) {
  const auto pieces =
      static_cast<int32_t>(smaller(ceil_div(count, queue.caps.cuda ? 256 : 8192), kMostPieces));
  if (!queue.caps.cuda) {
    parallel_for(pieces, 1, [&](int64_t first, int64_t last) {
      const Body own = body;
      for (int64_t piece = first; piece < last; ++piece) {
        const int64_t end = count * (piece + 1) / pieces;
        for (int32_t sum = 0; sum < sums; ++sum) {
          double total = 0;
          for (int64_t item = count * piece / pieces; item < end; ++item) total += own(item, sum);
          scratch[piece * sums + sum] = total;
        }
      }
    });
  } else if constexpr (kBuiltForCuda) {
    gpu::sum_pieces(queue, count, sums, pieces, body, scratch);
  }
  std::vector<double> result(sums);
  size_t at = 0;
  for (const double piece : read_back(queue, scratch, int64_t{pieces} * sums)) {
    result[at++ % sums] += piece;
  }
  return result;
}

/// An array of float32 or float64, for bodies that are not worth compiling for each.
struct Reals {
  void* data = nullptr;
  bool is_float64 = true;

  Reals() = default;
  Reals(const void* data, DType dtype)
      : data(const_cast<void*>(data)), is_float64(dtype == DType::kFloat64) {}

  RABBET_HOST_DEVICE double operator[](int64_t i) const {
    return is_float64 ? static_cast<const double*>(data)[i] : static_cast<const float*>(data)[i];
  }
  RABBET_HOST_DEVICE void set(int64_t i, double value) const {
    if (is_float64) {
      static_cast<double*>(data)[i] = value;
    } else {
      static_cast<float*>(data)[i] = static_cast<float>(value);
    }
  }
};

RABBET_HOST_DEVICE bool is_set(const uint8_t* flags, int64_t i) {
  return flags != nullptr && flags[i] != 0;
}

/// A shuffle of the numbers below 2^31, which stands in for random ones.
RABBET_HOST_DEVICE uint32_t shuffled(int64_t index) {
  constexpr uint32_t kBelow = 0x7fffffff;
  uint32_t bits = (static_cast<uint32_t>(index) + 1) * 0x9e3779b1U & kBelow;
  bits = (bits ^ bits >> 15) * 0x85ebca6bU & kBelow;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35U & kBelow;
  return bits ^ bits >> 16;
}

}  // namespace rabbet::detail
