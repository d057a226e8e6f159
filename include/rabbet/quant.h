// The int8 and float8 matrix product with scales, and the quantiser that feeds it.
// The rules that every operator keeps are in tensor.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "rabbet/tensor.h"

namespace rabbet::quant {

/// The longest sums that fit int32, without and with a zero point.
inline constexpr int64_t kMaxK = 131071;
inline constexpr int64_t kMaxKWithZeroPoint = 65535;

/// A number, or a float tensor that has one element or one for each row (or column). Its values
/// are converted to float32. Those for the rows of a batch may also be flat: (all rows, 1).
using Scale = std::variant<float, TensorView>;

/// A number from -128 to 127, or an int32 tensor shaped like a Scale, whose values are not checked.
using ZeroPoint = std::variant<int32_t, TensorView>;

struct ScaledMmArgs {
  TensorView a;    ///< (..., M, K) int8 or float8_e4m3fn; fastest with K contiguous.
  TensorView b;    ///< (K, N) of a's dtype; fastest with K contiguous, as a weight's transpose is.
  Scale scale_a;   ///< For each row: (..., M) or (..., M, 1).
  Scale scale_b;   ///< For each column: (N,), (1, N) or (N, 1).
  TensorView out;  ///< (..., M, N) float16, bfloat16 or float32.
  std::optional<TensorView> bias = {};       ///< (N,) of any float dtype.
  std::optional<ZeroPoint> zero_point = {};  ///< Of a.
  std::optional<TensorView> b_colsum = {};   ///< (N,) int32; computed when needed and absent.
};

[[nodiscard]] size_t scaled_mm_workspace(const ScaledMmArgs& args);

///   sum = sum over k of (a[m, k] - zero_point[m]) * b[k, n]     exact, in int32
///   t   = scale_b[n] * float32(sum)                             rounded to float32
///   out = fma(scale_a[m], t, bias[n])                           in float32, then rounded to out
///
/// That fixes every bit on every device and path, but for a NaN's sign and payload. No bias is +0,
/// and K = 0 gives the bias. On a GPU, an operand whose rows do not start at multiples of 16 bytes
/// may be copied first.
///
/// With float8 there is no zero point, and the sum is float32: its last bits depend on the device
/// and on M. Float8 may also have block scales, which are known by their shapes: scale_a
/// (..., M, ceil(K / 128)) together with scale_b (ceil(K / 128), ceil(N / 128)), at any strides.
/// With j counting blocks of 128 along K, of which the last may be partial, in float32:
///
///   out = bias[n] + sum over j of scale_a[m, j] * scale_b[j, n / 128] * (the sum over block j)
///
/// Two shapes that also fit a scale for each row and for each column mean that.
void scaled_mm(const ScaledMmArgs& args, const Context& ctx);

inline constexpr int64_t kMaxGroups = 4096;
inline constexpr int64_t kMaxGroupedRows = int64_t{1} << 30;

struct GroupedScaledMmArgs {
  TensorView a;        ///< (M, K) int8 or float8_e4m3fn, with its rows sorted by group.
  TensorView b;        ///< (G, K, N) of a's dtype, for G >= 1; fastest with K contiguous.
  TensorView scale_a;  ///< (M,) or (M, 1); or for float8 (M, ceil(K / 128)).
  TensorView scale_b;  ///< (G, N), (G, 1, N) or (G, N, 1); or (G, ceil(K / 128), ceil(N / 128)).
  TensorView offsets;  ///< (G,) int32 or int64: where each group's rows end.
  TensorView out;      ///< (M, N) float16, bfloat16 or float32.
  std::optional<TensorView> bias = {};  ///< (G, N) of any float dtype.
};

[[nodiscard]] size_t grouped_scaled_mm_workspace(const GroupedScaledMmArgs& args);

/// Each group's rows of out are scaled_mm of its rows of a, with its own b, scale_b and bias; for
/// int8, bit for bit. Groups have any size, 0 included. Rows after the last group are set to zero.
///
/// The offsets are read on the device, so a replayed graph follows new ones. Each is clamped to lie
/// between the one before it (or 0) and M. The weights of an empty group do not affect the result,
/// and cost no time unless b must be copied, as it is when its K is not contiguous or, on a GPU,
/// when its rows do not start at multiples of 16 bytes.
void grouped_scaled_mm(const GroupedScaledMmArgs& args, const Context& ctx);

struct IntMmArgs {
  TensorView a;    ///< As for scaled_mm, and int8.
  TensorView b;    ///< As for scaled_mm.
  TensorView out;  ///< (..., M, N) int32.
};

[[nodiscard]] size_t int_mm_workspace(const IntMmArgs& args);

/// The exact product.
void int_mm(const IntMmArgs& args, const Context& ctx);

/// The values of an (..., M, K) array that share a scale. Blocks at the edges are partial.
enum class Block : uint8_t {
  kRow,      ///< The scales are (..., M, 1).
  k1x128,    ///< The scales are (..., M, ceil(K / 128)). Float8 only.
  k128x128,  ///< The scales are (..., ceil(M / 128), ceil(K / 128)). Float8 only.
};

struct QuantizeArgs {
  TensorView x;      ///< (..., K) of any float dtype; converted to float32.
  TensorView q;      ///< The shape of x, int8 or float8_e4m3fn. Overwritten.
  TensorView scale;  ///< float32, shaped as `block` says. Overwritten.
  /// (..., 1) int32. Overwritten. Its presence asks for the asymmetric form.
  std::optional<TensorView> zero_point = {};
  Block block = Block::kRow;
};

[[nodiscard]] size_t quantize_workspace(const QuantizeArgs& args);

/// Gives each row, or each block, its own scale, in float32 with true division and ties to even:
///
///   symmetric    scale = max|x| / 127
///   asymmetric   scale = (hi - lo) / 255, zero_point = rint(-128 - lo / scale),
///                where lo = min(min x, 0) and hi = max(max x, 0)
///   q = clamp(rint(x / scale) + zero_point, -128, 127)
///
/// Float8 is symmetric only, with scale = max|x| / 448, and saturates; there NaN stays NaN.
/// The scale is raised to at least 2^-126. A row or block with NaN or infinity gets a NaN scale,
/// and rint of NaN is 0. Every device gives the same bits.
void quantize(const QuantizeArgs& args, const Context& ctx);

struct QuantizeStaticArgs {
  TensorView x;  ///< As for quantize.
  Scale scale;   ///< For each row: (...) or (..., 1).
  TensorView q;  ///< The shape of x, int8 or float8_e4m3fn. Overwritten.
  std::optional<ZeroPoint> zero_point = {};
};

[[nodiscard]] size_t quantize_static_workspace(const QuantizeStaticArgs& args);

/// The last line of quantize, with the caller's scale and zero point.
void quantize_static(const QuantizeStaticArgs& args, const Context& ctx);

struct RmsNormQuantizeArgs {
  TensorView x;                             ///< (..., K) of any float dtype.
  TensorView weight;                        ///< (K,) of any float dtype.
  TensorView q;                             ///< As for quantize.
  TensorView scale;                         ///< As for quantize.
  float eps = 1e-6F;                        ///< 0 or more.
  std::optional<TensorView> residual = {};  ///< The shape and dtype of x.
  std::optional<TensorView> total = {};     ///< Likewise, and given with it. Overwritten.
  Block block = Block::kRow;                ///< kRow or k1x128.
};

[[nodiscard]] size_t rms_norm_quantize_workspace(const RmsNormQuantizeArgs& args);

/// The symmetric quantize of a y that is never stored:
///
///   total = x + residual                                 rounded to x's dtype; x without a
///   residual y = total * rsqrt(mean(total^2) + eps) * weight      in float32, with the mean along
///   each row
///
/// Unless the squares leave float32's range, the scale is within 1e-5 (relative) of that of an
/// exact y, and q within one step. The last bits depend on the device and on the number of rows.
/// For K up to 32,768 each input is read from memory once. On a GPU, an input whose rows are less
/// aligned than a dense array's is copied first.
void rms_norm_quantize(const RmsNormQuantizeArgs& args, const Context& ctx);

enum class Activation : uint8_t {
  kSilu,      ///< x / (1 + exp(-x))
  kGelu,      ///< x * (1 + erf(x / sqrt(2))) / 2
  kGeluTanh,  ///< x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
};

struct GatedQuantizeArgs {
  TensorView gate;   ///< (..., K) of any float dtype.
  TensorView up;     ///< The shape and dtype of gate. The halves of one array need no copy.
  TensorView q;      ///< As for quantize.
  TensorView scale;  ///< As for quantize.
  Activation activation = Activation::kSilu;
  Block block = Block::kRow;  ///< kRow or k1x128.
};

[[nodiscard]] size_t gated_quantize_workspace(const GatedQuantizeArgs& args);

/// The symmetric quantize of y = activation(gate) * up, which is float32 and is never stored.
///
/// Unless all its gates lie far below zero, a scale is within 1e-5 (relative) of that of an exact
/// y, and q within one step. The last bits depend on the device. For K up to 32,768 each input is
/// read from memory once.
void gated_quantize(const GatedQuantizeArgs& args, const Context& ctx);

}  // namespace rabbet::quant
