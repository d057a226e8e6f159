// Elementwise operators and norms over lists of tensors, on multi_tensor_apply.
// The rules that every operator keeps are in tensor.h.
//
// Tensors are float16, bfloat16 (both computed in float32 and rounded once), float32 or float64, or
// complex where a contract says so. A list may mix dtypes. Partners, which are the tensors at one
// index of the different lists, share shape, device and dtype. Lists and tensors may be empty.
// A tensor that appears twice is updated twice, and may be its own partner; any other overlap with
// an updated tensor gives unspecified values.
//
// The workspace of an elementwise operator is 0 when partners fill their memory in the same order.
// A _workspace function accepts lists that span devices, so that they can be checked as a whole.
#pragma once

#include <complex>
#include <cstddef>
#include <optional>
#include <span>
#include <variant>

#include "rabbet/tensor.h"

namespace rabbet::foreach {

/// A scalar operand. Its imaginary part must be 0 for a real tensor.
using Number = std::complex<double>;

/// One number for all tensors, or one for each.
using Numbers = std::variant<Number, std::span<const Number>>;

struct BinaryArgs {
  TensorList tensors;
  /// A number; a number for each tensor; one float element on the tensors' device; or a partner for
  /// each tensor.
  std::variant<Number, std::span<const Number>, TensorView, TensorList> other;
  Number alpha = 1;  ///< For add_ and sub_; the others ignore it.
};

/// tensor += alpha * other. Also complex.
void add_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t add_workspace(const BinaryArgs& args);

/// tensor -= alpha * other. Also complex.
void sub_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t sub_workspace(const BinaryArgs& args);

/// tensor *= other. Also complex.
void mul_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t mul_workspace(const BinaryArgs& args);

/// tensor /= other.
void div_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t div_workspace(const BinaryArgs& args);

struct LerpArgs {
  TensorList tensors;
  TensorList ends;
  Numbers weight;
};

/// tensor += weight * (end - tensor), exact at weights 0 and 1.
void lerp_(const LerpArgs& args, const Context& ctx);
[[nodiscard]] size_t lerp_workspace(const LerpArgs& args);

struct TernaryArgs {
  TensorList tensors;
  TensorList a;
  TensorList b;
  Numbers value = Number(1);
};

/// tensor += value * a * b.
void addcmul_(const TernaryArgs& args, const Context& ctx);
[[nodiscard]] size_t addcmul_workspace(const TernaryArgs& args);

/// tensor += value * a / b.
void addcdiv_(const TernaryArgs& args, const Context& ctx);
[[nodiscard]] size_t addcdiv_workspace(const TernaryArgs& args);

struct CopyArgs {
  TensorList tensors;
  TensorList sources;
};

/// tensor = source. Also complex. Converts between the real dtypes, through float32 to 16 bits.
void copy_(const CopyArgs& args, const Context& ctx);
[[nodiscard]] size_t copy_workspace(const CopyArgs& args);

struct UnaryArgs {
  TensorList tensors;
};

/// tensor = 0. Also complex.
void zero_(const UnaryArgs& args, const Context& ctx);
[[nodiscard]] size_t zero_workspace(const UnaryArgs& args);

/// tensor = sqrt(tensor).
void sqrt_(const UnaryArgs& args, const Context& ctx);
[[nodiscard]] size_t sqrt_workspace(const UnaryArgs& args);

struct ClampArgs {
  TensorList tensors;
  std::optional<double> min = {};  ///< At least one of the two is given.
  std::optional<double> max = {};
};

/// tensor = min(max(tensor, min), max). NaN on either side gives NaN.
void clamp_(const ClampArgs& args, const Context& ctx);
[[nodiscard]] size_t clamp_workspace(const ClampArgs& args);

struct NormArgs {
  TensorList tensors;
  TensorView out;  ///< float32 or float64: (tensors.size(),) for norm, () for total_norm.
  double ord = 2;  ///< 1, 2 or infinity.
};

/// The norm of each tensor, summed in float64; 0 for an empty one. Also complex.
void norm(const NormArgs& args, const Context& ctx);
[[nodiscard]] size_t norm_workspace(const NormArgs& args);

/// The norm of all the tensors' elements together.
void total_norm(const NormArgs& args, const Context& ctx);
[[nodiscard]] size_t total_norm_workspace(const NormArgs& args);

struct ClipArgs {
  TensorList tensors;
  TensorView total_norm;  ///< One float element on the tensors' device.
  double max_norm;
};

/// tensor *= min(1, max_norm / (total_norm + 1e-6)). Given the result of total_norm(), this clips
/// gradients. Also complex.
void clip_(const ClipArgs& args, const Context& ctx);
[[nodiscard]] size_t clip_workspace(const ClipArgs& args);

}  // namespace rabbet::foreach
