// search on the CPU. A task is one worker for a group of queries: it turns its tiles of the codes
// into panels, reading each row once and where it lies, and compares each panel with all of them.
// For a few queries the panels would cost more than they save, and the rows are streamed.
// Until their distances are filtered, the planes of an index's query count as so many queries.
#include "ops/bits/search/kernels.h"
#include "ops/bits/search/panel_cpu.h"
#include "ops/bits/search/sieve_cpu.h"
#include "rabbet/detail/parallel.h"

namespace rabbet::detail::RABBET_TARGET {
namespace {

using Slice = Panel::Slice;
constexpr int kSliceBytes = sizeof(Slice);
constexpr int kMostQueries = CpuSearchPlan::kMostGroupQueries;

bool streams(const SearchProblem& problem, const CpuSearchPlan& plan) {
  return plan.group_queries * planes_of(problem.measure()) <= 4;
}

/// What a row that is masked or past the end adds to its distances, which no bound then admits.
constexpr uint32_t kExcluded = 1 << 30;

class Task {
 public:
  Task(const SearchProblem& problem, const CpuSearchPlan& plan, const char* prepared, int64_t index)
      : sieve_(problem, index / plan.workers * plan.group_queries),
        problem_(problem),
        codes_(problem.codes),
        worker_(static_cast<int>(index % plan.workers)),
        first_query_(index / plan.workers * plan.group_queries),
        query_count_(static_cast<int>(
            smaller<int64_t>(problem.queries.count - first_query_, plan.group_queries))),
        plane_count_(query_count_ * planes_of(problem.measure())),
        zeros_(prepared),
        queries_(prepared + (1 + first_query_ * planes_of(problem.measure())) * plan.query_bytes),
        query_pitch_(plan.query_bytes),
        streams_(streams(problem, plan)),
        sieves_(plan.sieves),
        tile_rows_(plan.tile_rows) {}

  /// Leaves its lists unfinished if it is interrupted.
  void run(Interruption& interruption) {
    for (int q = 0; q < query_count_; ++q) {
      bounds_[q] = problem_.has_radius() ? problem_.options.matches.bound : kNoBound;
      sieve_.follow_bound(q, bounds_[q]);
      sizes_[q] = 0;
    }
    const int64_t origin = smaller(worker_ * tile_rows_, codes_.count);
    const int64_t stride = problem_.workers * tile_rows_;
    const TileOrder order = spread_order(ceil_div(codes_.count - origin, stride));
    // Asking reads the clock, which can cost more than a panel; comparing a megabyte hides it.
    const int64_t panels_between_asks =
        ceil_div(1 << 20, kPanelRows * (codes_.length + 16) * plane_count_);
    int64_t panels = 0;
    for (int64_t i = 0, tile = 0; i < order.count; ++i, tile = order.after(tile)) {
      const int64_t first = origin + tile * stride;
      const int64_t end = smaller(first + tile_rows_, codes_.count);
      for (int64_t row = first; row < end; row += kPanelRows) {
        if (++panels == panels_between_asks) {
          if (interruption.requested()) return;
          panels = 0;
        }
        const int64_t next = row + kPanelRows;
        scan_panel(row, next < end ? next : origin + order.after(tile) * stride);
      }
    }
    for (int q = 0; q < query_count_; ++q) problem_.size(first_query_ + q, worker_) = sizes_[q];
  }

 private:
  void scan_panel(int64_t first_row, int64_t next_row) {
    Distances start = {};
    if (problem_.mask != nullptr || first_row + kPanelRows > codes_.count) {
      if (!exclude_rows(first_row, start)) return;
    }
    if (sieves_) {
      Distances ones = {};
      if (problem_.measure() == Measure::kTanimoto) add_streamed(zeros_, first_row, next_row, ones);
      sieve_.start_panel(first_row, below(start, 1), ones);
      start = {};
    }
    if (streams_) return stream(first_row, next_row, start);
    int64_t byte = 0;
    do {
      const auto bytes = static_cast<int>(smaller<int64_t>(codes_.length - byte, kPanelBytes));
      const bool ends = byte + bytes == codes_.length;
      fill(first_row, byte, bytes,
           ends ? (next_row - first_row) * codes_.pitch_bytes - byte : kPanelBytes);
      compare<Panel::kQueries>(0, byte, bytes, start, ends ? first_row : -1);
      byte += bytes;
    } while (byte < codes_.length);
  }

  /// Returns whether any row is left.
  bool exclude_rows(int64_t first_row, Distances& start) const {
    uint8_t kept[kPanelRows] = {};
    const auto rows = smaller<int64_t>(codes_.count - first_row, kPanelRows);
    for (int i = 0; i < rows; ++i)
      kept[i] = problem_.mask == nullptr ? 1 : problem_.mask[first_row + i];
    uint32_t all = kExcluded;
    for (int i = 0; i < kPanelRows; ++i) {
      start.of[i] = kept[i] != 0 ? 0 : kExcluded;
      all &= start.of[i];
    }
    return all == 0;
  }

  [[nodiscard]] int64_t total_bytes() const {
    return (codes_.count - 1) * codes_.pitch_bytes + codes_.length;
  }

  void stream(int64_t first_row, int64_t next_row, const Distances& start) {
    for (int plane = 0; plane < plane_count_; ++plane) {
      Distances sums = start;
      add_streamed(queries_ + plane * query_pitch_, first_row, next_row, sums);
      filter(plane, sums, first_row);
    }
  }

  void add_streamed(const char* query, int64_t first_row, int64_t next_row, Distances& sums) const {
    const int64_t pitch = codes_.pitch_bytes;
    const bool readable =
        (first_row + kPanelRows - 1) * pitch + codes_.length + kVectorBytes <= total_bytes();
    if (!readable) return add_last_rows(query, first_row, sums);
    Rows rows = codes_;
    rows.data = codes_.row(first_row);
    add_row_distances(query, rows, (next_row - first_row) * pitch, sums);
  }

  /// For the last rows, where whole vectors would reach past the end of the codes.
  [[gnu::noinline]] void add_last_rows(const char* query, int64_t first_row,
                                       Distances& sums) const {
    for (int i = 0; i < smaller<int64_t>(codes_.count - first_row, kPanelRows); ++i) {
      Words total = {};
      for (int64_t byte = 0; byte < codes_.length; byte += kVectorBytes) {
        Words code = {};
        std::memcpy(&code, codes_.row(first_row + i) + byte,
                    smaller<int64_t>(codes_.length - byte, kVectorBytes));
        total += widen(count_ones(code ^ load<Words>(query + byte)));
      }
      sums.of[i] += sum_lanes(total);
    }
  }

  /// `ahead` is how far on the next panel's bytes lie.
  void fill(int64_t first_row, int64_t first_byte, int bytes, int64_t ahead) {
    const int64_t pitch = codes_.pitch_bytes;
    for (int row = 0; row < kPanelRows; row += Panel::kSliceRows) {
      for (int byte = 0; byte < bytes; byte += kSliceBytes) {
        const int64_t offset = (first_row + row) * pitch + first_byte + byte;
        const int length = smaller(bytes - byte, kSliceBytes);
        if (offset + (Panel::kSliceRows - 1) * pitch + kSliceBytes > total_bytes()) {
          fill_from_last_rows(row, byte, offset, length, codes_.count - first_row - row);
          continue;
        }
        const auto inside = first_bytes<Slice>(length);
        panel_.fill(row, byte, [&](int i) {
          const char* slice = codes_.data + offset + i * pitch;
          if (byte % 64 == 0) prefetch(slice, ahead);
          return load<Slice>(slice) & inside;
        });
      }
    }
  }

  /// For the last rows, where whole slices would reach past the end of the codes.
  [[gnu::noinline]] void fill_from_last_rows(int row, int byte, int64_t offset, int length,
                                             int64_t rows_left) {
    Slice slices[Panel::kSliceRows] = {};
    for (int i = 0; i < smaller<int64_t>(rows_left, Panel::kSliceRows); ++i) {
      std::memcpy(slices + i, codes_.data + offset + i * codes_.pitch_bytes, length);
    }
    panel_.fill(row, byte, [&](int i) { return slices[i]; });
  }

  /// Compares the panel with the queries from `query` on, kCount at a time and then fewer. While
  /// more bytes of these rows are to come, `first_row` is -1 and the distances are kept as partial
  /// sums.
  template <int kCount>
  void compare(int query, int64_t byte, int bytes, const Distances& start, int64_t first_row) {
    for (; query + kCount <= plane_count_; query += kCount) {
      Distances whole[kCount];
      panel_.add<kCount>(queries_ + query * query_pitch_ + byte * Panel::kQueryGrowth, query_pitch_,
                         bytes,
                         {byte == 0 ? &start : partial_ + query, byte == 0 ? 0 : 1,
                          first_row < 0 ? partial_ + query : whole});
      for (int i = 0; i < kCount && first_row >= 0; ++i) filter(query + i, whole[i], first_row);
    }
    if constexpr (kCount > 1) compare<kCount / 2>(query, byte, bytes, start, first_row);
  }

  void filter(int query, const Distances& distances, int64_t first_row) {
    if (sieves_) return sift(query, distances, first_row);
    const uint64_t rows = below(distances, distance_limit(bounds_[query], first_row));
    if (rows != 0) collect(query, distances, rows, first_row);
  }

  /// The planes of a query come in order, and the last completes their weighted sum.
  [[gnu::noinline]] void sift(int plane, const Distances& distances, int64_t first_row) {
    int query = plane;
    const Distances* sums = &distances;
    if (problem_.measure() == Measure::kEstimate) {
      query = plane / Estimate::kPlanes;
      plane %= Estimate::kPlanes;
      const uint32_t weight = plane < Estimate::kDigitPlanes ? 1 : Estimate::kBase;
      if (plane == 0) weighted_ = {};
      for (int row = 0; row < kPanelRows; ++row) weighted_.of[row] += weight * distances.of[row];
      if (plane + 1 < Estimate::kPlanes) return;
      sums = &weighted_;
    }
    const uint64_t rows = sieve_.find(query, *sums, bounds_[query]);
    if (rows == 0) return;
    if (problem_.has_radius()) return sieve_.match(query, *sums, rows);
    collect(query, *sums, rows, first_row);
  }

  [[gnu::noinline]] void collect(int query, const Distances& distances, uint64_t rows,
                                 int64_t first_row) {
    Key* list = problem_.list(first_query_ + query, worker_);
    Key bound = bounds_[query];
    int size = sizes_[query];
    for (; rows != 0; rows &= rows - 1) {
      const int row = __builtin_ctzll(rows);
      const Key key = sieves_ ? sieve_.key(query, distances, row)
                              : make_key(static_cast<int32_t>(distances.of[row]), first_row + row);
      list[size] = key;
      size += key < bound ? 1 : 0;
      if (size == problem_.capacity) {
        bound = cpu::keep_smallest(list, size, problem_.k);
        size = problem_.k;
        sieve_.follow_bound(query, bound);
      }
    }
    bounds_[query] = bound;
    sizes_[query] = size;
  }

  Panel panel_;
  Distances partial_[kMostQueries];
  Distances weighted_;
  Sieve sieve_;
  Key bounds_[kMostQueries];
  int32_t sizes_[kMostQueries];
  const SearchProblem& problem_;
  Rows codes_;
  int worker_;
  int64_t first_query_;
  int query_count_;
  int plane_count_;
  const char* zeros_;  ///< A query whose distance from a row is the row's set bits.
  const char* queries_;
  int64_t query_pitch_;
  bool streams_;
  bool sieves_;
  int64_t tile_rows_;
};

}  // namespace

void search(const SearchProblem& problem, const CpuSearchPlan& plan, char* prepared,
            Interruption& interruption) {
  const Rows& queries = problem.queries;
  const int planes = planes_of(problem.measure());
  const int64_t bytes = problem.codes.length;
  std::memset(prepared, 0, plan.query_bytes);
  parallel_for(queries.count * planes, ceil_div(1 << 16, bytes + 1),
               [&](int64_t begin, int64_t end) {
                 for (int64_t plane = begin; plane < end; ++plane) {
                   const char* from = queries.row(plane / planes) + plane % planes * bytes;
                   char* to = prepared + (1 + plane) * plan.query_bytes;
                   std::memset(to, 0, plan.query_bytes);
                   if (streams(problem, plan)) {
                     for (int64_t i = 0; i < bytes; ++i) to[i] = from[i];
                   } else {
                     Panel::prepare(from, bytes, to);
                   }
                 }
               });
  const int64_t tasks = ceil_div(queries.count, plan.group_queries) * plan.workers;
  parallel_for(tasks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task)
      Task(problem, plan, prepared, task).run(interruption);
  });
  interruption.throw_if_requested();
  if (problem.has_radius()) return;
  const int64_t grain = ceil_div(1 << 12, int64_t{plan.workers} * plan.capacity);
  parallel_for(queries.count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t q = begin; q < end; ++q) cpu::merge(problem, q);
  });
}

}  // namespace rabbet::detail::RABBET_TARGET
