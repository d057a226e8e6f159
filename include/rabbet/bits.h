// Vectors of +1 and -1 packed into bits, and their matrix product.
// The rules that every operator keeps are in tensor.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "rabbet/tensor.h"

namespace rabbet::bits {

/// The longest row in a product: every sum up to this is exact in float32.
inline constexpr int64_t kMaxBits = int64_t{1} << 24;

/// Where a row's first element goes: in the highest bit of the first byte, or the lowest.
enum class BitOrder : uint8_t { kBig, kLittle };

struct PackArgs {
  TensorView x;       ///< (..., K) bool, integer or float.
  TensorView out;     ///< (..., ceil(K / 8)) uint8.
  int64_t zero = -1;  ///< The sign of 0 and -0.0: -1 or +1.
  BitOrder bitorder = BitOrder::kBig;
};

[[nodiscard]] size_t pack_workspace(const PackArgs& args);

/// A bit is 1 where x > 0, or with zero = +1 where x >= 0. NaN and padding give 0.
/// A matrix whose columns are contiguous is read in place too.
void pack(const PackArgs& args, const Context& ctx);

struct UnpackArgs {
  TensorView packed;  ///< (..., ceil(k / 8)) uint8.
  TensorView out;     ///< (..., k) of a signed integer or float dtype.
  BitOrder bitorder = BitOrder::kBig;
};

[[nodiscard]] size_t unpack_workspace(const UnpackArgs& args);

/// +1 for a set bit and -1 for a clear one.
void unpack(const UnpackArgs& args, const Context& ctx);

struct MatmulArgs {
  TensorView a;       ///< (..., M, K) of a float dtype.
  TensorView b;       ///< (K, N) of a float dtype, in either layout.
  TensorView out;     ///< (..., M, N) of a's dtype.
  int64_t zero = -1;  ///< As for pack.
};

/// Room for both operands' bits.
[[nodiscard]] size_t matmul_workspace(const MatmulArgs& args);

/// sign(a) @ sign(b), with signs as pack takes them. The exact sum is rounded once; K = 0 gives 0.
void matmul(const MatmulArgs& args, const Context& ctx);

struct MatmulPackedArgs {
  TensorView a;    ///< (..., M, ceil(k / 8)) uint8.
  TensorView b;    ///< (N, ceil(k / 8)) uint8.
  int64_t k;       ///< Bits in a row.
  TensorView out;  ///< (..., M, N) int32, int16 (for k <= 32767) or of a float dtype. With a
                   ///< threshold, (..., M, ceil(N / 8)) uint8.
  std::optional<TensorView> scale = {};  ///< (N,) of a float dtype, for a float out; 1 if absent.
  std::optional<TensorView> bias = {};   ///< Likewise; 0 if absent.
  std::optional<TensorView> threshold = {};  ///< (N,) int32.
  std::optional<TensorView> flip = {};       ///< (N,) bool, beside a threshold; false if absent.
};

[[nodiscard]] size_t matmul_packed_workspace(const MatmulPackedArgs& args);

/// dot = k - 2 * hamming(a, b). An integer out is dot. A float out is the float32
/// fma(scale[n], dot, bias[n]), rounded. With a threshold, out is the bits
/// (dot >= threshold[n]) != flip[n], laid out as by pack: the next layer's input.
///
/// Padding bits are not masked, so any bit order works as long as both sides pad alike. On a GPU,
/// operands whose rows do not start at multiples of 16 bytes are copied first.
void matmul_packed(const MatmulPackedArgs& args, const Context& ctx);

struct HammingArgs {
  TensorView a;    ///< (..., M, B) uint8.
  TensorView b;    ///< (N, B) uint8.
  TensorView out;  ///< (..., M, N) int32.
};

[[nodiscard]] size_t hamming_workspace(const HammingArgs& args);

/// The number of bits in which each row of a differs from each row of b.
void hamming(const HammingArgs& args, const Context& ctx);

}  // namespace rabbet::bits
