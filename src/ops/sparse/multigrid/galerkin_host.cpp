// R @ A @ P for scalars on the CPU. Each row of R @ A is multiplied by P at once, so it is never
// counted, sorted or stored. That is most of the time of two separate products.
#include <vector>

#include "ops/sparse/arithmetic/row_sum.h"
#include "ops/sparse/multigrid/hierarchy.h"

namespace rabbet::detail::host {

std::optional<OwnedBsr> galerkin_product(const Bsr& restriction, const Bsr& matrix,
                                         const Bsr& prolongation, int64_t most_blocks,
                                         const Memory& memory) {
  struct Entry {
    int32_t column;
    double value;
  };
  const int64_t size = restriction.grid_rows;
  std::vector<std::vector<Entry>> rows(size);
  std::atomic<int64_t> blocks = 0;
  for_rows(restriction, [&](int64_t begin, int64_t end, const auto& stops) {
    RowSum<double> half(matrix);
    RowSum<double> whole(prolongation);
    const Zeroed<int32_t> nodes = zeroed<int32_t>(matrix.grid_cols);
    const Zeroed<double> factors = zeroed<double>(matrix.grid_cols);
    const Zeroed<int32_t> columns = zeroed<int32_t>(size);
    for (int64_t row = begin; row < end && blocks <= most_blocks && !stops(row); ++row) {
      const int64_t reached =
          half.add(columns_of(restriction, row),
                   static_cast<const double*>(restriction.values) + restriction.offsets[row],
                   std::span(nodes.get(), matrix.grid_cols));
      for (int64_t i = 0; i < reached; ++i) factors[i] = half.take(nodes[i]);
      const int64_t length =
          whole.add(std::span(nodes.get(), reached), factors.get(), std::span(columns.get(), size));
      sort_columns(std::span(columns.get(), length));
      rows[row].resize(length);
      for (int64_t i = 0; i < length; ++i) rows[row][i] = {columns[i], whole.take(columns[i])};
      blocks += length;
    }
  });
  if (blocks > smaller<int64_t>(most_blocks, INT32_MAX)) return {};

  OwnedBsr result =
      memory.take_matrix({size, size, blocks, nullptr, nullptr, nullptr, DType::kFloat64});
  auto* offsets = static_cast<int32_t*>(result.memory[0].get());
  auto* columns = static_cast<int32_t*>(result.memory[1].get());
  auto* values = static_cast<double*>(result.memory[2].get());
  int32_t place = offsets[0] = 0;
  for (const std::vector<Entry>& row : rows) {
    for (const Entry& entry : row) {
      columns[place] = entry.column;
      values[place++] = entry.value;
    }
    *++offsets = place;
  }
  return result;
}

}  // namespace rabbet::detail::host
