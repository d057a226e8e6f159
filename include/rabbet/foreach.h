// Elementwise operators and norms over lists of tensors, on multi_tensor_apply.
// The rules that every operator keeps are in tensor.h.
//
// Tensors are float16, bfloat16 (both computed in float32 and rounded once), float32 or float64, or
// complex where a contract says so. A list may mix dtypes. Partners, which are the tensors at one
// index of the different lists, share shape, device and dtype. Lists and tensors may be empty.
// A tensor that appears twice is updated twice, and may be its own partner; any other overlap with
// an updated tensor gives unspecified values.
//
// The workspace of an elementwise operator is 0 when partners have their axes in the same order in
// memory, and are dense or slices such as a matrix's columns; multi_tensor_apply.h has the rule.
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

/// tensor = tensor ^ other, as C's pow, and within 4 units in the last place. A number is first
/// rounded to the type that is computed in. As in PyTorch, the numbers 0.5 and -0.5 mean sqrt_ and
/// rsqrt_, which differ from pow at -0 and -infinity.
void pow_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t pow_workspace(const BinaryArgs& args);

/// tensor = max(tensor, other), under both of PyTorch's names. NaN on either side gives NaN.
void maximum_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t maximum_workspace(const BinaryArgs& args);
void clamp_min_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t clamp_min_workspace(const BinaryArgs& args);

/// tensor = min(tensor, other), likewise.
void minimum_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t minimum_workspace(const BinaryArgs& args);
void clamp_max_(const BinaryArgs& args, const Context& ctx);
[[nodiscard]] size_t clamp_max_workspace(const BinaryArgs& args);

struct LerpArgs {
  TensorList tensors;
  TensorList ends;
  Numbers weight = Number(0);
  TensorList weights = {};  ///< Partners that take the place of `weight`, unless there are none.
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

// tensor = f(tensor), for the functions below. Those that the C library has mean what they do
// there, for zeros, infinities and NaN too, except that round_ takes a tie to the even side.
//
//   frac_   tensor - trunc(tensor)     reciprocal_  1 / tensor         sigmoid_  1 / (1 +
//   e^-tensor) neg_    -tensor                    rsqrt_       1 / sqrt(tensor)   sign_     1 or
//   -1; else 0
//
// Results are within 4 units in the last place (erfc_: 8; lgamma_: 8, or 1e-5). Those of abs_,
// ceil_, floor_, frac_, neg_, reciprocal_, round_, sign_, sqrt_ and trunc_ are the same on every
// device.

void abs_(const UnaryArgs& args, const Context& ctx);
void acos_(const UnaryArgs& args, const Context& ctx);
void asin_(const UnaryArgs& args, const Context& ctx);
void atan_(const UnaryArgs& args, const Context& ctx);
void ceil_(const UnaryArgs& args, const Context& ctx);
void cos_(const UnaryArgs& args, const Context& ctx);
void cosh_(const UnaryArgs& args, const Context& ctx);
void erf_(const UnaryArgs& args, const Context& ctx);
void erfc_(const UnaryArgs& args, const Context& ctx);
void exp_(const UnaryArgs& args, const Context& ctx);
void expm1_(const UnaryArgs& args, const Context& ctx);
void floor_(const UnaryArgs& args, const Context& ctx);
void frac_(const UnaryArgs& args, const Context& ctx);
void lgamma_(const UnaryArgs& args, const Context& ctx);
void log_(const UnaryArgs& args, const Context& ctx);
void log10_(const UnaryArgs& args, const Context& ctx);
void log1p_(const UnaryArgs& args, const Context& ctx);
void log2_(const UnaryArgs& args, const Context& ctx);
void neg_(const UnaryArgs& args, const Context& ctx);
void reciprocal_(const UnaryArgs& args, const Context& ctx);
void round_(const UnaryArgs& args, const Context& ctx);
void rsqrt_(const UnaryArgs& args, const Context& ctx);
void sigmoid_(const UnaryArgs& args, const Context& ctx);
void sign_(const UnaryArgs& args, const Context& ctx);
void sin_(const UnaryArgs& args, const Context& ctx);
void sinh_(const UnaryArgs& args, const Context& ctx);
void sqrt_(const UnaryArgs& args, const Context& ctx);
void tan_(const UnaryArgs& args, const Context& ctx);
void tanh_(const UnaryArgs& args, const Context& ctx);
void trunc_(const UnaryArgs& args, const Context& ctx);

[[nodiscard]] size_t abs_workspace(const UnaryArgs& args);
[[nodiscard]] size_t acos_workspace(const UnaryArgs& args);
[[nodiscard]] size_t asin_workspace(const UnaryArgs& args);
[[nodiscard]] size_t atan_workspace(const UnaryArgs& args);
[[nodiscard]] size_t ceil_workspace(const UnaryArgs& args);
[[nodiscard]] size_t cos_workspace(const UnaryArgs& args);
[[nodiscard]] size_t cosh_workspace(const UnaryArgs& args);
[[nodiscard]] size_t erf_workspace(const UnaryArgs& args);
[[nodiscard]] size_t erfc_workspace(const UnaryArgs& args);
[[nodiscard]] size_t exp_workspace(const UnaryArgs& args);
[[nodiscard]] size_t expm1_workspace(const UnaryArgs& args);
[[nodiscard]] size_t floor_workspace(const UnaryArgs& args);
[[nodiscard]] size_t frac_workspace(const UnaryArgs& args);
[[nodiscard]] size_t lgamma_workspace(const UnaryArgs& args);
[[nodiscard]] size_t log_workspace(const UnaryArgs& args);
[[nodiscard]] size_t log10_workspace(const UnaryArgs& args);
[[nodiscard]] size_t log1p_workspace(const UnaryArgs& args);
[[nodiscard]] size_t log2_workspace(const UnaryArgs& args);
[[nodiscard]] size_t neg_workspace(const UnaryArgs& args);
[[nodiscard]] size_t reciprocal_workspace(const UnaryArgs& args);
[[nodiscard]] size_t round_workspace(const UnaryArgs& args);
[[nodiscard]] size_t rsqrt_workspace(const UnaryArgs& args);
[[nodiscard]] size_t sigmoid_workspace(const UnaryArgs& args);
[[nodiscard]] size_t sign_workspace(const UnaryArgs& args);
[[nodiscard]] size_t sin_workspace(const UnaryArgs& args);
[[nodiscard]] size_t sinh_workspace(const UnaryArgs& args);
[[nodiscard]] size_t sqrt_workspace(const UnaryArgs& args);
[[nodiscard]] size_t tan_workspace(const UnaryArgs& args);
[[nodiscard]] size_t tanh_workspace(const UnaryArgs& args);
[[nodiscard]] size_t trunc_workspace(const UnaryArgs& args);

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
