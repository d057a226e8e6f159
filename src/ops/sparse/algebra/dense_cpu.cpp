// Dense arrays out of a matrix on the CPU: its diagonal, or all of it.
#include "ops/sparse/algebra/kernels.h"
#include "ops/sparse/cpu.h"

namespace rabbet::detail::RABBET_TARGET {

void find_diagonal(const Bsr& matrix, int32_t* blocks, const Queue& /*queue*/) {
  parallel_for(matrix.grid_rows, kGrain / 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      blocks[row] = find_block(matrix.offsets, matrix.columns, row, row);
    }
  });
}

void to_dense(const Bsr& matrix, void* out, const Queue& /*queue*/) {
  const int64_t rows = matrix.block_rows;
  const int64_t line_bytes = matrix.block_cols * size_of(matrix.dtype);
  const int64_t pitch = matrix.grid_cols * line_bytes;
  parallel_for(matrix.grid_rows * rows, ceil_div(4 * kGrainElements, pitch),
               [&](int64_t begin, int64_t end) {
                 for (int64_t line = begin; line < end; ++line) {
                   char* to = static_cast<char*>(out) + line * pitch;
                   std::memset(to, 0, pitch);
                   const int32_t* offsets = matrix.offsets + line / rows;
                   for (int64_t block = offsets[0]; block < offsets[1]; ++block) {
                     std::memcpy(to + matrix.columns[block] * line_bytes,
                                 static_cast<const char*>(matrix.values) +
                                     (block * rows + line % rows) * line_bytes,
                                 line_bytes);
                   }
                 }
               });
}

}  // namespace rabbet::detail::RABBET_TARGET
