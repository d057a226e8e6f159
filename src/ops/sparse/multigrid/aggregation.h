// The loop bodies that group a level's nodes into aggregates, which are the next level's nodes.
//
// Roots are chosen so that no two are within two strong connections of each other, and no more
// could be added. Each takes its neighbours, and the nodes that are left join a neighbour's.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "ops/sparse/for_each.h"

namespace rabbet::detail {

/// How much two nodes pull each other along: -u_i . A_ij u_j / (|u_i| |u_j|), summed over the first
/// few modes u. The sign matters, since flat cells have large entries that push instead.
struct MeasureStrength {
  Bsr matrix;
  const int32_t* rows;
  const double* modes;
  int32_t mode_count;
  int32_t modes_used;
  const double* inverse_norms;
  float* strengths;

  RABBET_HOST_DEVICE void operator()(int64_t block, int32_t /*part*/) const {
    const int64_t side = matrix.block_rows;
    const int64_t row = rows[block];
    const int64_t column = matrix.columns[block];
    const float* values = static_cast<const float*>(matrix.values) + block * side * side;
    double sum = 0;
    if (side * mode_count == 1) sum = -modes[row] * modes[column] * values[0];
    for (int64_t r = 0; r < side && side * mode_count > 1; ++r) {
      const double* left = modes + (row * side + r) * mode_count;
      for (int64_t c = 0; c < side; ++c) {
        const double* right = modes + (column * side + c) * mode_count;
        double overlap = 0;
        for (int32_t u = 0; u < modes_used; ++u) overlap += left[u] * right[u];
        sum -= overlap * values[r * side + c];
      }
    }
    strengths[block] =
        row == column ? 0 : static_cast<float>(sum * inverse_norms[row] * inverse_norms[column]);
  }
};

/// The norms for MeasureStrength.
struct MeasureModes {
  const double* modes;
  int64_t side;
  int32_t mode_count;
  int32_t modes_used;
  double* inverse_norms;

  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t /*part*/) const {
    double sum = 0;
    for (int64_t i = node * side; i < (node + 1) * side; ++i) {
      for (int32_t u = 0; u < modes_used; ++u) {
        sum += modes[i * mode_count + u] * modes[i * mode_count + u];
      }
    }
    inverse_norms[node] = sum > 0 ? 1 / __builtin_sqrt(sum) : 0;
  }
};

struct FindStrongest {
  const int32_t* offsets;
  const float* strengths;
  float* strongest;

  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t /*part*/) const {
    float most = 0;
    for (int32_t block = offsets[node]; block < offsets[node + 1]; ++block) {
      most = larger(most, strengths[block]);
    }
    strongest[node] = most;
  }
};

/// A connection is strong if it has `share` of the strongest at either end. The neighbour through a
/// weak one is the node itself, so that the passes below need not tell the two kinds apart.
struct ListNeighbours {
  /// The diagonal is 1, so this is rounding noise.
  static constexpr float kNegligible = 1e-6F;

  const int32_t* rows;
  const int32_t* columns;
  const float* strengths;
  const float* strongest;
  float share;
  int32_t* neighbours;

  RABBET_HOST_DEVICE void operator()(int64_t block, int32_t /*part*/) const {
    const float bound = share * smaller(strongest[rows[block]], strongest[columns[block]]);
    neighbours[block] =
        strengths[block] > larger(bound, kNegligible) ? columns[block] : rows[block];
  }
};

/// The strong connections, and the state of the choice of roots.
struct Election {
  static constexpr uint32_t kOut = 0;
  static constexpr uint32_t kRoot = UINT32_MAX;

  const int32_t* offsets;
  const int32_t* neighbours;
  uint32_t* ranks;       ///< kOut, kRoot, or for a node that is undecided a number of its own.
  uint32_t* best_ranks;  ///< The highest rank of each node and its neighbours.

  [[nodiscard]] RABBET_HOST_DEVICE uint32_t highest(const uint32_t* of, int64_t node) const {
    uint32_t most = of[node];
    for (int32_t block = offsets[node]; block < offsets[node + 1]; ++block) {
      most = larger(most, of[neighbours[block]]);
    }
    return most;
  }
};

/// A node without neighbours is left to the smoother.
struct Nominate : Election {
  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t /*part*/) const {
    int32_t block = offsets[node];
    while (block < offsets[node + 1] && neighbours[block] == node) ++block;
    ranks[node] = block < offsets[node + 1] ? shuffled(node) + 1 : kOut;
    best_ranks[node] = ranks[node] == kOut ? kOut : 1;
  }
};

struct SpreadRanks : Election {
  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t /*part*/) const {
    if (best_ranks[node] != kRoot && best_ranks[node] != kOut) {
      best_ranks[node] = highest(ranks, node);
    }
  }
};

/// Returns 1 for a node that is still undecided. The one of the highest rank never is.
struct Decide : Election {
  RABBET_HOST_DEVICE double operator()(int64_t node, int32_t /*sum*/) const {
    const uint32_t rank = ranks[node];
    if (rank == kOut || rank == kRoot) return 0;
    const uint32_t best = best_ranks[node] == kRoot ? kRoot : highest(best_ranks, node);
    if (best != kRoot && best != rank) return 1;
    ranks[node] = best == rank ? kRoot : kOut;
    return 0;
  }
};

/// What SpreadRanks and Decide do in many rounds, on one thread of a CPU. Taking the nodes in their
/// own order also packs a mesh's aggregates more closely, which saves steps.
inline void elect_in_order(const Election& election, int64_t nodes) {
  const auto is_taken = [&](int32_t node) { return election.best_ranks[node] == Election::kRoot; };
  for (int64_t node = 0; node < nodes; ++node) {
    const std::span around(election.neighbours + election.offsets[node],
                           election.neighbours + election.offsets[node + 1]);
    const bool is_root = election.ranks[node] != Election::kOut &&
                         !is_taken(static_cast<int32_t>(node)) &&
                         std::ranges::none_of(around, is_taken);
    election.ranks[node] = is_root ? Election::kRoot : Election::kOut;
    if (!is_root) continue;
    election.best_ranks[node] = Election::kRoot;
    for (const int32_t neighbour : around) election.best_ranks[neighbour] = Election::kRoot;
  }
}

/// `flags` has an element more than there are nodes.
struct FlagRoots {
  const uint32_t* ranks;
  int64_t nodes;
  int32_t* flags;

  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t /*part*/) const {
    flags[node] = node < nodes && ranks[node] == Election::kRoot ? 1 : 0;
  }
};

/// A node that has no aggregate takes that of its strongest neighbour which has one.
struct JoinAggregate {
  const int32_t* offsets;
  const int32_t* neighbours;
  const float* strengths;
  const uint32_t* ranks;  ///< If this is not null, `before` holds only for the roots.
  const int32_t* before;
  int32_t* after;

  [[nodiscard]] RABBET_HOST_DEVICE int32_t aggregate_of(int64_t node) const {
    return ranks == nullptr || ranks[node] == Election::kRoot ? before[node] : -1;
  }

  RABBET_HOST_DEVICE void operator()(int64_t node, int32_t /*part*/) const {
    int32_t chosen = aggregate_of(node);
    float most = 0;
    for (int32_t block = offsets[node], end = chosen < 0 ? offsets[node + 1] : 0; block < end;
         ++block) {
      const int32_t aggregate = aggregate_of(neighbours[block]);
      if (aggregate >= 0 && strengths[block] > most) {
        chosen = aggregate;
        most = strengths[block];
      }
    }
    after[node] = chosen;
  }
};

/// A block's target is its neighbour's aggregate, or failing that its own row's. It is stored plus
/// 1, so that 0 means none.
struct AimAtAggregates {
  const int32_t* rows;
  const int32_t* aggregates;
  const int32_t* neighbours;
  int32_t* targets;  ///< May be `neighbours`.

  RABBET_HOST_DEVICE void operator()(int64_t block, int32_t /*part*/) const {
    const int32_t aggregate = aggregates[neighbours[block]];
    targets[block] = 1 + (aggregate >= 0 ? aggregate : aggregates[rows[block]]);
  }
};

/// Makes the structure whose row for each target lists that target's aggregate.
struct ListTargets {
  int32_t* offsets;  ///< From its second element on, it serves as the columns too.

  RABBET_HOST_DEVICE void operator()(int64_t target, int32_t /*part*/) const {
    offsets[target] = static_cast<int32_t>(larger<int64_t>(target - 1, 0));
  }
};

}  // namespace rabbet::detail
