// Arrays that come through __dlpack__, such as CuPy's and JAX's, and the parts of the DLPack 1.x
// binary interface that a consumer reads.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

#include "python/arrays.h"

namespace rabbet::python::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kCopied = 2;

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kCuda = 2;
inline constexpr int32_t kCudaHost = 3;
inline constexpr int32_t kCudaManaged = 13;

enum class Kind : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6,
  kFloat8E4M3FN = 10
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  Kind kind;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  ///< Null for a row-major tensor, before version 1.2.
  uint64_t byte_offset;
};

/// In a capsule named "dltensor_versioned". One named "dltensor" starts with a bare Tensor.
struct Versioned {
  uint32_t major;
  uint32_t minor;
  void* manager;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Tensor tensor;
};

/// In the capsule `__dlpack_c_exchange_api__` of an array type. A function that fails returns -1
/// with a Python exception set.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const ExchangeApi* previous;
  void* allocate;
  void* export_managed;
  void* import_managed;
  /// The shape and strides are the array's own, and last until it is next changed.
  int (*view)(void* array, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

[[gnu::always_inline]] inline std::optional<DType> dtype_from(Kind kind, int64_t bits) {
  const auto nth = [&](DType first, int64_t least_bits, int64_t most_bits) -> std::optional<DType> {
    if (bits < least_bits || bits > most_bits || (bits & (bits - 1)) != 0) return {};
    return static_cast<DType>(static_cast<int>(first) + std::countr_zero<uint64_t>(bits) -
                              std::countr_zero<uint64_t>(least_bits));
  };
  switch (kind) {
    case Kind::kFloat8E4M3FN: return nth(DType::kFloat8E4M3FN, 8, 8);
    case Kind::kBool: return nth(DType::kBool, 8, 8);
    case Kind::kInt: return nth(DType::kInt8, 8, 64);
    case Kind::kUInt: return nth(DType::kUInt8, 8, 64);
    case Kind::kFloat: return bits == 16 ? DType::kFloat16 : nth(DType::kFloat32, 32, 64);
    case Kind::kBFloat: return nth(DType::kBFloat16, 16, 16);
    case Kind::kComplex: return nth(DType::kComplex64, 64, 128);
  }
  return {};
}

void fill_view(const char* op, ArgName name, nb::handle object, const Tensor& tensor,
               TensorView& view);

}  // namespace rabbet::python::dlpack

namespace rabbet::python {

void read_producer(const char* op, ArgName name, nb::handle object, TensorView& view, Array& array);

/// Keeps these objects alive until the work that is now queued on the stream has run.
void hold_until_done(const std::vector<nb::object>& objects, const Context& ctx);

/// On a GPU, every producer but PyTorch gets its results and its stream from CuPy.
nb::object allocate_cupy(TensorView& view);
void* cupy_stream(Device device);

void register_producers();

}  // namespace rabbet::python
