// The TMA/wgmma main loop. Persistent blocks work through tiles of out, 128 bytes of K a step.
// Only the tile's width is a template argument; all else comes from the HopperPlan.
//
// Warp 0       One thread waits on empty[s], then has TMA fill stage s, in every block of the
//              cluster that shares the operand.
// Warps 1-3    Fetch the epilogue's row and column terms for a tile while it is being multiplied.
// Warps 4-11   One or two warpgroups, 64 rows each. They wait on full[s], run wgmma into registers,
//              and arrive on the cluster's empty[s] once that wgmma has finished reading. After the
//              last step each warp gives its 16 rows to its TileWriter; they store nothing before
//              the terms have come, and so not before the previous kernel has ended.
//
// Staging is apart from the stages, so that the next tile loads while this one is stored. TMA reads
// zeros past the edges of a and b, which add nothing to a sum, so the loop needs no tail.
#pragma once

#include <utility>

#include "cuda/overlap.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/wgmma.cuh"
#include "product/sm90_split.cuh"
#include "product/sm90_writer.cuh"

namespace rabbet::detail::sm90 {

inline constexpr int kWarpgroupThreads = 4 * kWarpSize;
inline constexpr int kTermThreads = 3 * kWarpSize;

/// The base of an instruction's trait, which adds kWgmma and kKind.
struct IntegerMma {
  static constexpr char kSigns[] = "";
};

/// A place in the ring of stages.
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

template <class Mma, class Epilogue, int kColumns>
class Block {
  using Origin = HopperPlan::Origin;
  using Sums = sm90::Sums<kColumns>;
  static constexpr int kBlockBytes = HopperPlan::kBlockBytes;
  /// Whether each step is summed apart, and then added to float32 totals.
  static constexpr bool kPromotes = Mma::kKind == ProductKind::kFloat8;
  /// As many chunks as a tile of 16-bit results has, less what wide column terms take to convert.
  static constexpr int kMostHeld = kPromotes || kColumns < 192                 ? 0
                                   : sizeof(typename Epilogue::ColumnTerm) > 8 ? 2
                                                                               : kColumns / 64;
  using Writer = TileWriter<Epilogue, kColumns, kMostHeld>;

 public:
  /// Only the widest tiles need more than the 168 registers that 384 threads start with.
  static constexpr bool kMovesRegisters = kColumns >= (kPromotes ? 128 : 192);

  __device__ Block(char* shared, const Operands& operands, const Product& product,
                   const Epilogue& epilogue)
      : shared_(shared, product.plan.hopper),
        operands_(operands),
        product_(product),
        plan_(product.plan.hopper),
        epilogue_(epilogue) {}

  __device__ void set_up() const {
    const int thread = threadIdx.x;
    const uint32_t consumer_warps = 4 * plan_.warpgroups;
    if (thread < plan_.stages) {
      ptx::mbarrier_init(shared_.full(thread), 1);
      ptx::mbarrier_init(shared_.empty(thread), consumer_warps * plan_.sharing_blocks());
    } else if (thread == kWarpSize) {
      ptx::mbarrier_init(shared_.terms_full(), +kTermThreads);
      ptx::mbarrier_init(shared_.terms_empty(), consumer_warps * kWarpSize);
      if (plan_.splits > 1) {
        ptx::mbarrier_init(shared_.inbox_full(), 1);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                       shared_.inbox_full(), plan_.inbox_bytes(split()));
      }
      prefetch_description(operands_.a);
      prefetch_description(operands_.b[0]);
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
    meet_cluster();
  }

  /// Also ends the kernel: a block must not leave while another may still arrive on its barriers.
  __device__ void meet_cluster() const {
    if (plan_.cluster_blocks() == 1) return;
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }

  __device__ void load_operands() const {
    const int down = rank() % plan_.cluster_rows;
    const int across = rank() / plan_.cluster_rows;
    const int a_part = plan_.loaded_rows / plan_.cluster_columns;
    const int b_part = kColumns / plan_.cluster_rows;
    uint16_t a_blocks = 0;
    for (int i = 0; i < plan_.cluster_columns; ++i)
      a_blocks |= 1 << (i * plan_.cluster_rows + down);
    const uint16_t b_blocks = ((1 << plan_.cluster_rows) - 1) << (across * plan_.cluster_rows);

    const int classes_in_last_group = product_.b.count & (plan_.classes - 1);

    Cursor cursor;
    for_each_unit([&](int unit, bool is_last) {
      const Origin origin = start_tile(unit);
      const CUtensorMap& b = operands_.b[origin.row_class < classes_in_last_group];
      const int b_byte = static_cast<int>(origin.row_class * product_.b.pitch_bytes) & ~15;
      const int b_row = origin.column + down * b_part;
      const int k_first = split() * k_bytes();
      const int a_row = origin.row_class * product_.a.count + origin.row;
      for (int byte = 0; byte < k_bytes(); byte += kBlockBytes, cursor.advance(plan_.stages)) {
        char* stage = shared_.stage(cursor.stage);
        // Any sooner, the next kernel's prefetch would compete with these loads.
        if (is_last && byte + 8 * kBlockBytes >= k_bytes()) gpu::admit_next_kernel();
        uint64_t* barrier = shared_.full(cursor.stage);
        wait(shared_.empty(cursor.stage), cursor.parity ^ 1);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                       plan_.stage_bytes());
        load_box(stage + (plan_.loaded_rows + down * b_part) * kBlockBytes, b,
                 b_byte + k_first + byte, b_row, barrier, b_blocks);
        load_box(stage + across * a_part * kBlockBytes, operands_.a, k_first + byte,
                 a_row + across * a_part, barrier, a_blocks);
      }
    });
  }

  /// L2 is coherent, so this is safe even if the previous kernel is still writing b.
  __device__ void prefetch_b(int thread) const {
    const int rows = kColumns / plan_.cluster_rows;
    const int first = plan_.origin(ptx::get_sreg_clusterid_x(), rank()).column +
                      rank() % plan_.cluster_rows * rows;
    if (thread >= rows || first + thread >= product_.b.count) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(product_.b.row(first + thread)),
                 "r"(plan_.prefetched_bytes));
  }

  __device__ void load_terms() const {
    constexpr int kColumnsEach = ceil_div(kColumns, kTermThreads);
    constexpr int kRowsEach = ceil_div(2 * HopperPlan::kWarpgroupRows, kTermThreads);
    const auto own = [](int i) -> int { return threadIdx.x - kWarpSize + i * kTermThreads; };
    const bool has_factors = Mma::kKind == ProductKind::kInt8 && product_.has_factors();
    uint32_t parity = 1;
    for_each_unit([&](int unit, bool) {
      const Origin origin = start_tile(unit);
      const auto column = [&](int i) {
        return smaller<int64_t>(plan_.column_of(origin, own(i)), product_.b.count - 1);
      };
      const auto row = [&](int i) {
        return smaller<int64_t>(origin.row + own(i), product_.a.count - 1);
      };
      // Fetched before there is room for them, as that can take longer than a short K.
      typename Epilogue::ColumnTerm columns[kColumnsEach];
      typename Epilogue::RowTerm rows[kRowsEach];
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) columns[i] = epilogue_.column(column(i));
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) rows[i] = epilogue_.row(row(i));
      wait(shared_.terms_empty(), parity);
      parity ^= 1;
#pragma unroll
      for (int i = 0; i < kColumnsEach; ++i) {
        if (own(i) >= kColumns) break;
        shared_.column_terms()[own(i)] = columns[i];
        if (has_factors)
          shared_.column_factors()[own(i)] = factor_at(product_.column_factors, column(i));
      }
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        if (own(i) >= plan_.tile_rows()) break;
        shared_.row_terms()[own(i)] = rows[i];
        if (has_factors) shared_.row_factors()[own(i)] = factor_at(product_.row_factors, row(i));
      }
      if (own(0) == 0) shared_.origin() = origin;
      ptx::mbarrier_arrive(shared_.terms_full());
    });
  }

  /// `warp` counts from the first that multiplies.
  __device__ void multiply_and_store(int warp) const {
    Cursor cursor;
    uint32_t terms_parity = 0;
    if (plan_.prefetched_bytes > 0) prefetch_b(warp * kWarpSize + lane());
    Writer writer(shared_, operands_, product_, epilogue_, warp);
    for_each_unit([&](int, bool is_last) {
      Sums sums;
      Origin origin;
      multiply(sums, warp / 4, cursor, writer, [&] {
        wait(shared_.terms_full(), terms_parity);
        terms_parity ^= 1;
        origin = shared_.origin();
        writer.read_terms();
      });
      const bool has_totals = plan_.splits == 1 || join(sums, warp);
      if (has_totals && origin.row + 16 * warp < product_.a.count) {
        if (Mma::kKind == ProductKind::kInt8 && product_.has_factors())
          writer.subtract_factors(sums);
        writer.write(sums, origin, is_last);
      }
      ptx::mbarrier_arrive(shared_.terms_empty());
    });
    writer.finish();
  }

 private:
  /// Calls function(unit, whether it is the last).
  template <class Function>
  __device__ __forceinline__ void for_each_unit(const Function& function) const {
    const int units = plan_.units_down * plan_.units_across;
    for (int unit = ptx::get_sreg_clusterid_x(); unit < units; unit += plan_.clusters) {
      function(unit, unit + plan_.clusters >= units);
    }
  }

  /// Returns once global memory may be touched. The divisions that find a tile take hundreds of
  /// cycles, so the first tile's overlap the previous kernel, and no warp that multiplies does any.
  __device__ __forceinline__ Origin start_tile(int unit) const {
    Origin origin = plan_.origin(unit, rank());
    asm volatile("" : "+r"(origin.row), "+r"(origin.column), "+r"(origin.row_class));
    gpu::await_previous_kernel();
    if (plan_.prefetched_bytes == 0) gpu::admit_next_kernel();
    return origin;
  }

  __device__ __forceinline__ void release(int stage) const {
    if (lane() < plan_.sharing_blocks()) arrive_in_block(shared_.empty(stage), split() + lane());
  }

  struct Step {
    uint64_t a;
    uint64_t b;
  };

  __device__ __forceinline__ Step await_step(int warpgroup, Cursor cursor) const {
    const uint32_t stage = shared_address(shared_.stage(0)) + cursor.stage * plan_.stage_bytes();
    wait(shared_.full(cursor.stage), cursor.parity);
    return {describe_operand(stage + warpgroup * HopperPlan::kWarpgroupRows * kBlockBytes),
            describe_operand(stage + plan_.loaded_rows * kBlockBytes)};
  }

  __device__ __forceinline__ static void start(Sums& sums, Step step, bool accumulates) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBlockBytes / 32; ++i) {
      wgmma<Mma>(sums, step.a + 2 * i, step.b + 2 * i, accumulates || i > 0);
    }
    wgmma_commit();
  }

  /// Calls at_end() during the last step, or after it.
  template <class Function>
  __device__ __forceinline__ void multiply(Sums& sums, int warpgroup, Cursor& cursor,
                                           Writer& writer, const Function& at_end) const
    requires(!kPromotes)
  {
    int previous = 0;
#pragma unroll 1
    for (int byte = 0; byte < k_bytes(); byte += kBlockBytes, cursor.advance(plan_.stages)) {
      start(sums, await_step(warpgroup, cursor), byte > 0);
      // This step stays in flight while the one before it frees its stage.
      wgmma_wait<1>();
      if (byte > 0) release(previous);
      previous = cursor.stage;
      writer.step();
    }
    writer.hold_nothing();
    at_end();
    wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  /// While one warpgroup adds, the other has the tensor cores.
  template <class Function>
  __device__ __forceinline__ void multiply(Sums& sums, int warpgroup, Cursor& cursor, Writer&,
                                           const Function& at_end) const
    requires(kPromotes)
  {
#pragma unroll
    for (uint32_t& sum : sums) sum = 0;
    Step next = await_step(warpgroup, cursor);
#pragma unroll 1
    for (int byte = 0; byte < k_bytes(); byte += kBlockBytes) {
      Sums step;
      start(step, next, false);
      const int stage = cursor.stage;
      cursor.advance(plan_.stages);
      if (byte + kBlockBytes < k_bytes()) next = await_step(warpgroup, cursor);
      wgmma_wait<0>();
      pin(step);
      release(stage);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        sums[i] = __float_as_uint(__uint_as_float(sums[i]) + __uint_as_float(step[i]));
      }
    }
    at_end();
  }

  __device__ __forceinline__ bool join(Sums& sums, int warp) const {
    if constexpr (kColumns <= HopperPlan::kWidestSplitTile) {
      using Sum = std::conditional_t<kPromotes, float, uint32_t>;
      if (warp < plan_.loaded_warps()) return join_splits<Sum>(sums, shared_, plan_, warp, split());
    }
    return false;
  }

  /// A cluster's blocks either share operands or split K, so one of these two is 0.
  __device__ int rank() const { return ptx::get_sreg_cluster_ctarank() - split(); }
  __device__ int split() const {
    return kColumns <= HopperPlan::kWidestSplitTile
               ? ptx::get_sreg_cluster_ctarank() & (plan_.splits - 1)
               : 0;
  }
  __device__ int k_bytes() const { return plan_.k_bytes; }

  SharedMemory<Epilogue, kColumns> shared_;
  const Operands& operands_;
  const Product& product_;
  const HopperPlan& plan_;
  const Epilogue& epilogue_;
};

template <class Mma, class Epilogue, int kColumns>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    product_kernel(const __grid_constant__ Operands operands,
                   const __grid_constant__ Product product,
                   const __grid_constant__ Epilogue epilogue) {
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) char shared[];
  const Block<Mma, Epilogue, kColumns> block(shared, operands, product, epilogue);
  block.set_up();

  constexpr bool kMovesRegisters = decltype(block)::kMovesRegisters;
  // The shuffle and the election tell the compiler what is the same across a warp, which keeps
  // addresses and operand descriptions in uniform registers.
  const int warp = __shfl_sync(gpu::kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp < 4) {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp > 0) {
      block.load_terms();
    } else if (elect_one()) {
      block.load_operands();
    }
    __syncwarp();
    block.meet_cluster();
  } else {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    block.multiply_and_store(warp - 4);
    block.meet_cluster();
  }
}

template <class Mma, class Epilogue, int kColumns>
void launch_product(const Product& product, const Epilogue& epilogue, const Queue& queue) {
  constexpr auto kKernel = product_kernel<Mma, Epilogue, kColumns>;
  const HopperPlan& plan = product.plan.hopper;
  gpu::allow_all_shared_memory<kKernel>(queue.caps);

  const int64_t out_bytes = size_of(product.out.dtype);
  const Rows& b = product.b;
  const auto describe_b = [&](int64_t groups, int64_t classes) {
    const int64_t width = (classes - 1) * b.pitch_bytes + b.length;
    return describe_matrix({b.data, b.dtype, groups, width, plan.classes * b.pitch_bytes},
                           kColumns / plan.cluster_rows);
  };
  Operands operands{describe_matrix(plan.classes > 1 ? product.prepared_a : product.a,
                                    plan.loaded_rows / plan.cluster_columns),
                    {describe_b(b.count / plan.classes, plan.classes)}};
  if (b.count % plan.classes != 0) {
    operands.b[1] = describe_b(b.count / plan.classes + 1, b.count % plan.classes);
  }
  operands.stores_by_tma = !kPacksBits<Epilogue> && plan.classes == 1 &&
                           kColumns * out_bytes % 128 == 0 && product.out.rows_aligned(16) &&
                           product.out.length * out_bytes % 16 == 0;
  if (operands.stores_by_tma) operands.out = describe_matrix(product.out, 16);
  const gpu::Grid grid{.blocks = plan.blocks,
                       .threads = (1 + plan.warpgroups) * kWarpgroupThreads,
                       .shared_bytes = plan.shared_bytes,
                       .cluster_blocks = plan.cluster_blocks()};
  gpu::launch(kKernel, gpu::starting_early(grid, queue), queue.stream, operands, product, epilogue);
}

template <class Mma, class Epilogue, size_t kChoice = 0>
void run_product(const Product& product, const Epilogue& epilogue, const Queue& queue) {
  if constexpr (kChoice < std::size(HopperPlan::kTileColumns)) {
    constexpr int kColumns = HopperPlan::kTileColumns[kChoice];
    if constexpr (has_hopper_kernel(Mma::kKind, kColumns)) {
      if (product.plan.hopper.tile_columns == kColumns) {
        return launch_product<Mma, Epilogue, kColumns>(product, epilogue, queue);
      }
    }
    run_product<Mma, Epilogue, kChoice + 1>(product, epilogue, queue);
  } else {
    throw Error("rabbet", "no kernel has tiles of ", product.plan.hopper.tile_columns, " columns.");
  }
}

}  // namespace rabbet::detail::sm90
