// The Hopper kernel's tensor maps, and the parts of its shared memory, where the plan puts them.
#pragma once

#include "cuda/ring.cuh"
#include "cuda/wgmma.cuh"
#include "product/product.h"
#include "rabbet/detail/launch.cuh"

namespace rabbet::detail::sm90 {

using gpu::kWarpSize;

/// The threads that fetch terms.
inline constexpr int kTermThreads = 3 * kWarpSize;

struct Operands {
  CUtensorMap a;
  /// One row of these maps spans a row of b from each class. If b's rows do not divide evenly, the
  /// classes that have one row more read from the second map, which is longer and narrower.
  CUtensorMap b[2];
  CUtensorMap out;
  bool stores_pieces;  ///< The rows of out can be stored 16 bytes at a time.
  bool stores_by_tma;  ///< Also, a tile ends where one of TMA's boxes does.
};

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

template <class Epilogue, int kColumns>
class SharedMemory {
  using RowTerm = typename Epilogue::RowTerm;
  using ColumnTerm = typename Epilogue::ColumnTerm;

 public:
  __device__ SharedMemory(char* base, const HopperPlan& plan) : base_(base), plan_(plan) {}

  __device__ char* stage(int index) const { return base_ + index * plan_.stage_bytes(); }
  __device__ char* staging(int warp, int buffer) const {
    return at<char>(plan_.staging_offset) +
           (warp * plan_.staging_buffers + buffer) * HopperPlan::kStagingBytes;
  }

  __device__ char* inbox() const { return at<char>(plan_.inbox_offset); }

  __device__ uint64_t* terms_full() const { return at<uint64_t>(plan_.barriers_offset); }
  __device__ uint64_t* terms_empty() const { return terms_full() + 1; }
  __device__ uint64_t* inbox_full() const { return terms_full() + 2; }
  __device__ Ring<> ring() const { return {terms_full() + 3, plan_.stages}; }

  /// With groups: the rows of the tile that begins in this stage.
  __device__ int& rows_in(int stage) const { return at<int>(plan_.groups_offset)[stage]; }
  __device__ int32_t* group_table() const { return &rows_in(HopperPlan::kMaxStages); }

  /// The tile that the terms belong to.
  __device__ HopperPlan::Origin& origin() const {
    return *at<HopperPlan::Origin>(plan_.origin_offset);
  }
  __device__ ColumnTerm* column_terms() const { return at<ColumnTerm>(plan_.terms_offset); }
  __device__ RowTerm* row_terms() const {
    return reinterpret_cast<RowTerm*>(column_terms() + kColumns);
  }
  __device__ uint32_t* column_corrections() const { return at<uint32_t>(plan_.corrections_offset); }
  __device__ uint32_t* row_corrections() const { return column_corrections() + kColumns; }

 private:
  template <class T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  char* base_;
  const HopperPlan& plan_;
};

}  // namespace rabbet::detail::sm90
