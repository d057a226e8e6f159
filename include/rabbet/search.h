// Exact nearest neighbours among binary codes, and the ranking of candidates by dot product.
// The rules that every operator keeps are in tensor.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "rabbet/bits.h"
#include "rabbet/tensor.h"

namespace rabbet::bits {

/// The most neighbours that search finds for a query.
inline constexpr int64_t kMaxNeighbors = 2048;

/// The most rows that search takes.
inline constexpr int64_t kMaxCodes = (int64_t{1} << 39) - 1;

/// The most bits in a code, and the most rows, under Metric::kTanimoto.
inline constexpr int64_t kMaxTanimotoBits = 16384;
inline constexpr int64_t kMaxTanimotoCodes = INT32_MAX;

enum class Metric : uint8_t {
  kHamming,  ///< The number of bits that differ, as int32.
  /// 1 - |a and b| / |a or b|, or 0 for two empty codes, of uint8 codes. Rows are ranked by the
  /// exact fraction, and the distance is that fraction rounded once to float32.
  kTanimoto,
};

struct SearchArgs {
  TensorView queries;    ///< (Q, B), or (B,) for one; uint8 or int8. 8 B is at most kMaxBits.
  TensorView codes;      ///< (N, B) of the queries' dtype.
  int64_t k;             ///< 1 to kMaxNeighbors.
  TensorView distances;  ///< (Q, k) of the metric's dtype, or (k,) for one query.
  TensorView ids;        ///< int64, of the same shape.
  /// bool: the rows to search, (N,) for all queries or (Q, N) for each. All rows if absent.
  std::optional<TensorView> mask = {};
  Metric metric = Metric::kHamming;
};

/// A few times k keys for each query and worker, and never the Q x N distances. On the CPU a worker
/// is a thread, so ask again after set_num_threads. A GPU also packs a (Q, N) mask into bits.
[[nodiscard]] size_t search_workspace(const SearchArgs& args);

/// For each query, the k nearest rows of codes: nearest first, ties to the smaller id, the same on
/// every device. Places that no row can fill get id -1, and distance INT32_MAX or infinity.
///
/// The CPU reads rows where they lie, at any alignment. On a GPU, rows that do not start at
/// multiples of 16 bytes are copied first, unless there are at most 32 queries (and on Hopper at
/// least 2^19 rows).
void search(const SearchArgs& args, const Context& ctx);

struct SearchRadiusArgs {
  TensorView queries;  ///< As for search, and so are codes, mask and metric.
  TensorView codes;
  double radius;         ///< Not NaN. Under Tanimoto it is rounded to float32, as distances are.
  TensorView offsets;    ///< (Q + 1,) int64.
  TensorView distances;  ///< (P,) of the metric's dtype, where P is any number.
  TensorView ids;        ///< (P,) int64.
  std::optional<TensorView> mask = {};
  Metric metric = Metric::kHamming;
};

/// What search takes, and up to 32 bytes for each of the P places.
[[nodiscard]] size_t search_radius_workspace(const SearchRadiusArgs& args);

/// For each query, every row at a distance of at most `radius`. Query i's rows are in the places
/// from offsets[i] up to offsets[i + 1]: nearest first, ties to the smaller id.
///
/// offsets[Q] is always the number of pairs found. If that is more than P, the other offsets are 0
/// and no place is filled; call again with room for it. Spare places are unspecified.
void search_radius(const SearchRadiusArgs& args, const Context& ctx);

struct RescoreArgs {
  TensorView queries;     ///< (Q, D) of a float dtype, or (D,) for one.
  TensorView vectors;     ///< (N, D) int8 or of a float dtype.
  TensorView candidates;  ///< (Q, c) int64 rows of vectors, or (c,). "ids" in Python and in errors.
  int64_t k;              ///< 1 to INT32_MAX.
  TensorView scores;      ///< (Q, k) float32, or (k,) for one query.
  TensorView ids;         ///< int64, of the same shape.
};

/// 16 bytes for each candidate.
[[nodiscard]] size_t rescore_workspace(const RescoreArgs& args);

/// For each query, the k candidates whose rows have the largest dot product with it: best first,
/// ties to the smaller id, NaN last. Elements are converted to float32 and summed in it, in an
/// order that depends on the device and on D alone. A candidate outside 0 to N - 1 is skipped, and
/// one that is given twice is ranked twice. Spare places come after all others, with id -1 and
/// -inf.
///
/// Only the candidates' rows of vectors are read, whatever its strides.
void rescore(const RescoreArgs& args, const Context& ctx);

}  // namespace rabbet::bits
