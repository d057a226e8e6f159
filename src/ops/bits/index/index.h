// The operators behind Python's rabbet.bits.Index, which docs/search.md describes.
//
// A vector less the mean is its residual. That is padded with zeros to the bits of a code, dealt
// out into blocks, and each block is rotated. A row keeps the signs of the result, and a query nine
// levels of it. Every device gives the same bits.
#pragma once

#include <optional>

#include "rabbet/search.h"

namespace rabbet::detail {

enum class IndexMetric : uint8_t { kCosine, kDot, kL2 };

struct CodeArgs {
  const char* op;
  const char* name;     ///< Of `vectors`, in errors.
  TensorView vectors;   ///< (N, D) of a float dtype, or (D,) for one.
  TensorView mean;      ///< (D,) float32.
  TensorView rotation;  ///< (blocks, W, W) float32. W is a multiple of 32, and blocks * W of 128.
  IndexMetric metric;
  bool are_queries;
  TensorView codes;  ///< uint8: blocks * W bits for each row, or for each plane of a query.
  /// float32: the RowFactors of each row, or the Estimate of each query. The first is NaN for a
  /// vector that is not finite, is too long to score, or is not finite in `kept`.
  TensorView terms;
  /// The vectors in any float dtype, with int16 for bfloat16. Under cosine they have length 1 or 0.
  std::optional<TensorView> kept;
};

[[nodiscard]] size_t code_vectors_workspace(const CodeArgs& args);
void code_vectors(const CodeArgs& args, const Context& ctx);

struct EstimateArgs {
  TensorView queries;    ///< The codes that code_vectors gives for queries,
  TensorView estimates;  ///< and their terms.
  TensorView codes;      ///< The same for rows.
  TensorView factors;
  std::optional<TensorView> query_tags;  ///< int32, one for each query.
  TensorView row_tags;                   ///< (N,) int32.
  int64_t k;
  TensorView costs;  ///< float32: squared distances, or minus the scores.
  TensorView rows;   ///< int64.
};

/// As bits::search, by the least estimated cost.
[[nodiscard]] size_t search_estimates_workspace(const EstimateArgs& args);
void search_estimates(const EstimateArgs& args, const Context& ctx);

/// As bits::rescore, by minus the squared distance.
[[nodiscard]] size_t rescore_by_distance_workspace(const bits::RescoreArgs& args);
void rescore_by_distance(const bits::RescoreArgs& args, const Context& ctx);

}  // namespace rabbet::detail
