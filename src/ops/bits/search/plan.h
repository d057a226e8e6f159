// How a search is divided among workers and, on a GPU, into rounds.
//
// A worker scans its share of the rows for a group of queries. It has a list for each, to which it
// adds the keys that are under the query's bound; when one fills, it keeps the best and lowers its
// own copy of the bound. So the result never depends on how tight a bound is, and only the time
// does.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/bits/search/scores.h"

namespace rabbet::detail {

struct SearchShape {
  int64_t queries;
  int64_t codes;
  int64_t bytes;
  int k;
  int alignment = 16;  ///< The most bytes, up to 16, at whose multiples all the codes start.
  Measure measure = Measure::kHamming;
  bool masks_each = false;  ///< Each query has a mask of its own.
  bool has_radius = false;  ///< Then k is 1.

  /// Whether the scan must end in the general sieve. The plain Hamming search has faster ways.
  [[nodiscard]] bool sieves() const {
    return measure != Measure::kHamming || masks_each || has_radius;
  }
};

TileOrder spread_order(int64_t tiles);

struct CpuSearchPlan {
  static constexpr int kMostGroupQueries = 256;  ///< Each plane counts as a query.
  /// The rows that are compared with a query at once.
  static constexpr int kPanelRows = 64;

  bool sieves;
  int group_queries;
  int64_t batch_queries;  ///< The queries that have lists at one time.
  /// The workers of one group of queries. They take the tiles in turn, so that a mask which keeps
  /// one stretch of the rows leaves work for all of them.
  int workers;
  int64_t tile_rows;
  int64_t worker_rows;  ///< The most that one worker scans.
  int capacity;         ///< The keys that a list can hold.
  int64_t query_bytes;  ///< Room for one plane of a query as the micro-kernel reads it.
};

CpuSearchPlan plan_cpu_search(const SearchShape& shape, int threads);

/// The shared memory of the Hopper scan: the stages of codes, and then the parts at these offsets.
struct ScanLayout {
  static constexpr int kTileRows = 256;
  static constexpr int kStepQueries = 64;
  static constexpr int kBlockBytes = 128;  ///< What a stage holds of each row.
  static constexpr int kStageBytes = kTileRows * kBlockBytes;
  /// A quarter of a tile's terms, padded so that the four start in different banks.
  static constexpr int kTermPitch = kTileRows / 4 + 4;
  static constexpr int kMaxSharedBytes = 227 * 1024;
  /// Memory delivers rows up to this long faster than one warpgroup can filter them.
  static constexpr int kMostBytesInTurns = 64;
  /// An estimate's terms: a row's set bits, its two factors and its tag.
  static constexpr int kEstimateTerms = 4;

  int stages;
  int queries_offset;
  int terms_offset;
  int states_offset;
  int barriers_offset;
  int shared_bytes;
};

/// The kernels that can scan on a GPU. All but the first run on any.
enum class GpuScan : uint8_t {
  kHopper,     ///< scan_sm90.cuh
  kHeld,       ///< held_cuda.cu
  kStaged,     ///< staged_cuda.cu
  kDirect,     ///< scan_cuda.cu
  kShortRows,  ///< short_rows_cuda.cu
};

/// On a GPU each round scans the next stretch of the tile order, and a merge of the workers' lists
/// then gives all of them the bound for the next. A seeding round comes first: it lists only the
/// best of every kChainRows rows, for a first bound, and its tiles are scanned again.
struct GpuSearchPlan {
  static constexpr int kChainRows = 16;
  /// The lanes that add to a list at once, and so the room that it must have.
  static constexpr int kListLanes = 4;
  static constexpr int kWarpQueries = 16;
  static constexpr int kPortableTileRows = 64;
  static constexpr int kMostWorkers = 1024;
  static constexpr int kMostRounds = 16;
  /// A query's packed mask has this many bytes for each ScanLayout::kTileRows rows.
  static constexpr int kMaskTileBytes = ScanLayout::kTileRows / 8;

  static constexpr int kShortTileRows = 256;
  static constexpr int kMostShortQueries = 16;
  static constexpr int kMostShortBytes = 48;
  static constexpr int kMostHeldBytes = 128;
  static constexpr int kHeldWorkers = 4;  ///< In one block.
  /// The queries of a block in the held and the staged scan, unless they are an index's.
  static constexpr int kBlockQueries = 128;

  GpuScan scan;
  int tile_rows;
  ScanLayout layout;
  int group_queries;      ///< The queries of one worker.
  int64_t batch_queries;  ///< The queries that have lists at one time.
  int workers;            ///< The workers of one group of queries.
  /// 2 where a block's warpgroups have the same queries and take its tiles in turn; otherwise 1.
  int worker_lists = 1;
  int capacity;  ///< The keys that a list can hold.
  TileOrder order;
  int64_t seed_tiles;  ///< 0 when there are too few rows to seed from.
  int rounds;
  int64_t round_ends[kMostRounds];
};

/// Many queries among few codes need no lists, rounds or merge: see few_codes_cuda.cu.
struct FewCodes {
  static constexpr int kMostNeighbors = 32;
  static constexpr int kIdBits = 13;
  static constexpr int kMostBytes = 1 << 13;

  static bool suits(const SearchShape& shape);
};

/// The bytes at whose multiples the codes must start, or else be copied.
int64_t code_alignment(Measure measure, int64_t queries, int64_t codes, const DeviceCaps& caps);

GpuSearchPlan plan_gpu_search(const SearchShape& shape, const DeviceCaps& caps);

}  // namespace rabbet::detail
