// The product's loop on Hopper. A block stays on its SM and works through the tiles that the
// scheduler gives it, one block of K a step. Only the tile's width is a template argument; its
// other sizes come from the HopperPlan. The warps have three jobs:
//
// Warp 0       One thread waits until a stage of the ring is empty, then has TMA fill it, in every
//              block of the cluster that shares the operand.
// Warps 1-3    Fetch the epilogue's row and column terms for a tile while it is being multiplied,
//              and the hook's terms, if it has any (sm90_block_terms.cuh).
// Warps 4-11   One or two warpgroups, 64 rows each, multiply (sm90_multiplier.cuh). Each warp then
//              gives its 16 rows to its TileWriter. They store nothing before the terms have come,
//              and so not before the previous kernel has ended.
//
// Results are staged apart from the ring, so that the next tile loads while this one is stored. TMA
// reads zeros past the edges of a and b, which add nothing to a sum, so the loop needs no tail.
// A block waits only for its own cluster, so the blocks need not all be on the GPU at once.
#pragma once

#include <utility>

#include "cuda/overlap.cuh"
#include "cuda/shared_memory.cuh"
#include "product/groups.cuh"
#include "product/sm90_multiplier.cuh"
#include "product/sm90_split.cuh"
#include "product/sm90_writer.cuh"

namespace rabbet::detail::sm90 {

template <class Mma, int kColumns, class Scheduler, class Hook, class Epilogue>
class Block {
  using Origin = HopperPlan::Origin;
  using Multiplier = sm90::Multiplier<Mma, kColumns, Hook>;
  /// A wide tile of 16-bit results can wait in registers whole, unless a hook needs them or large
  /// column terms take many to convert.
  static constexpr int kMostHeld = AddsBlocks<Hook> || kColumns < 192          ? 0
                                   : sizeof(typename Epilogue::ColumnTerm) > 8 ? 2
                                                                               : kColumns / 64;
  static constexpr bool kGrouped = Scheduler::kGrouped;
  using Writer = TileWriter<Epilogue, kColumns, kMostHeld, kGrouped>;

 public:
  /// Only the widest tiles need more than the 168 registers that 384 threads start with.
  static constexpr bool kMovesRegisters = kColumns >= (AddsBlocks<Hook> ? 96 : 192);

  __device__ Block(char* shared, const Operands& operands, const Product& product,
                   const Scheduler& scheduler, const Hook& hook, const Epilogue& epilogue)
      : shared_(shared, product.plan.hopper),
        operands_(operands),
        product_(product),
        plan_(product.plan.hopper),
        scheduler_(scheduler),
        hook_(hook),
        epilogue_(epilogue) {
    if constexpr (kGrouped) scheduler_.table = shared_.group_table();
  }

  __device__ void set_up() {
    const int thread = threadIdx.x;
    const uint32_t consumer_warps = 4 * plan_.warpgroups;
    if (thread < plan_.stages) {
      shared_.ring().set_up(thread, 1, consumer_warps * plan_.sharing_blocks());
    } else if (thread == kWarpSize) {
      ptx::mbarrier_init(shared_.terms_full(), +kTermThreads);
      ptx::mbarrier_init(shared_.terms_empty(), consumer_warps * kWarpSize);
      if (plan_.splits > 1) {
        ptx::mbarrier_init(shared_.inbox_full(), 1);
        expect_bytes(shared_.inbox_full(), plan_.inbox_bytes(split()));
      }
      BlockTerms<Hook, kColumns>(shared_.stage(0), plan_).set_up();
      prefetch_description(operands_.a);
      prefetch_description(operands_.b[0]);
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    ptx::fence_proxy_async(ptx::space_shared);
    if constexpr (kGrouped) {
      gpu::await_previous_kernel();
      gpu::fill_table(scheduler_, product_.a.count, plan_.tile_rows());
    }
    __syncthreads();
    unit_count_ = scheduler_.count(plan_.units);
    // The shuffle tells the compiler that a count from shared memory is the same across the warp.
    if constexpr (kGrouped) unit_count_ = __shfl_sync(gpu::kAllLanes, unit_count_, 0);
    meet_cluster();
  }

  /// The kernel also ends with this: a block must not leave while another may still arrive on its
  /// barriers.
  __device__ void meet_cluster() const {
    if (plan_.cluster_blocks() == 1) return;
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }

  __device__ void load_operands() const {
    const int down = rank() % plan_.cluster_rows;
    const int across = rank() / plan_.cluster_rows;
    const int b_part = kColumns / plan_.cluster_rows;
    uint16_t a_blocks = 0;
    for (int i = 0; i < plan_.cluster_columns; ++i)
      a_blocks |= 1 << (i * plan_.cluster_rows + down);
    const uint16_t b_blocks = ((1 << plan_.cluster_rows) - 1) << (across * plan_.cluster_rows);

    const int longer_classes = product_.b.count & (plan_.classes - 1);

    const Ring<> ring = shared_.ring();
    Slot slot;
    for_each_unit([&](int unit, bool is_last) {
      const Origin origin = start_tile(unit);
      const CUtensorMap& b = operands_.b[origin.row_class < longer_classes];
      const int b_byte = static_cast<int>(origin.row_class * product_.b.pitch_bytes) & ~15;
      const int b_row = rows_of(origin.group).first_of_b + origin.column + down * b_part;
      const int k_first = split() * k_bytes();
      const int a_row = origin.row_class * product_.a.count + origin.row;
      const int rows =
          kGrouped ? smaller(origin.end_row - origin.row, plan_.loaded_rows) : plan_.loaded_rows;
      const int a_rows = kGrouped ? (rows + plan_.box_rows - 1) & -plan_.box_rows : rows;
      if constexpr (kGrouped) {
        ring.await_empty(slot);
        shared_.rows_in(slot.stage) = rows;
      }
      for (int byte = 0; byte < k_bytes(); byte += kBlockBytes, ring.advance(slot)) {
        char* stage = shared_.stage(slot.stage);
        // If the next kernel started sooner, its prefetch would compete with these loads.
        if (is_last && byte + 8 * kBlockBytes >= k_bytes()) gpu::admit_next_kernel();
        uint64_t* barrier = ring.start_filling(slot, (a_rows + kColumns) * kBlockBytes);
        load_box(stage + (plan_.loaded_rows + down * b_part) * kBlockBytes, b,
                 b_byte + k_first + byte, b_row, barrier, b_blocks);
        // The blocks that share a's tile take its boxes in turn. Without groups each has just one.
#pragma unroll 1
        for (int row = across * plan_.box_rows; !kGrouped || row < a_rows;
             row += plan_.cluster_columns * plan_.box_rows) {
          load_box(stage + row * kBlockBytes, operands_.a, k_first + byte, a_row + row, barrier,
                   a_blocks);
          if constexpr (!kGrouped) break;
        }
      }
    });
  }

  /// L2 is coherent, so this is safe even if the previous kernel is still writing b.
  __device__ void prefetch_b(int thread) const {
    const int rows = kColumns / plan_.cluster_rows;
    const int first =
        origin_of(ptx::get_sreg_clusterid_x()).column + rank() % plan_.cluster_rows * rows;
    if (thread >= rows || first + thread >= product_.b.count) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(product_.b.row(first + thread)),
                 "r"(plan_.prefetched_bytes));
  }

  __device__ void load_terms() const {
    constexpr int kColumnsEach = ceil_div(kColumns, kTermThreads);
    constexpr int kRowsEach = ceil_div(2 * HopperPlan::kWarpgroupRows, kTermThreads);
    const auto own = [](int i) -> int { return threadIdx.x - kWarpSize + i * kTermThreads; };
    BlockTerms<Hook, kColumns> block_terms(shared_.stage(0), plan_);
    uint32_t parity = 1;
    for_each_unit([&](int unit, bool) {
      const Origin origin = start_tile(unit);
      block_terms.fetch(hook_, product_, origin, split() * k_bytes() / kBlockBytes, own(0));
      const auto column = [&](int i) {
        return origin.group * product_.b.count +
               smaller<int64_t>(plan_.column_of(origin, own(i)), product_.b.count - 1);
      };
      const auto row = [&](int i) {
        return smaller<int64_t>(origin.row + own(i), product_.a.count - 1);
      };
      // The terms are fetched before there is room for them in shared memory, since fetching can
      // take longer than multiplying a short K.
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
        if constexpr (HasCorrection<Epilogue>) {
          const auto& correction = epilogue_.correction;
          if (correction.is_active())
            shared_.column_corrections()[own(i)] = correction.column(column(i));
        }
      }
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        if (own(i) >= plan_.tile_rows()) break;
        shared_.row_terms()[own(i)] = rows[i];
        if constexpr (HasCorrection<Epilogue>) {
          const auto& correction = epilogue_.correction;
          if (correction.is_active()) shared_.row_corrections()[own(i)] = correction.row(row(i));
        }
      }
      if (own(0) == 0) shared_.origin() = origin;
      ptx::mbarrier_arrive(shared_.terms_full());
    });
    if constexpr (kGrouped) {
      gpu::clear_ungrouped_rows(scheduler_, product_.out, own(0) / kWarpSize,
                                kTermThreads / kWarpSize);
    }
  }

  /// `warp` counts from the first that multiplies.
  __device__ void multiply_and_store(int warp) const {
    Multiplier multiplier(shared_.stage(0), shared_.ring(), plan_, warp, split());
    uint32_t terms_parity = 0;
    if (plan_.prefetched_bytes > 0) prefetch_b(warp * kWarpSize + lane());
    Writer writer(shared_, operands_, product_, epilogue_, warp);
    for_each_unit([&](int, bool is_last) {
      const auto await_terms = [&] {
        wait(shared_.terms_full(), terms_parity);
        terms_parity ^= 1;
      };
      if constexpr (kGrouped) {
        const int rows = __shfl_sync(gpu::kAllLanes, shared_.rows_in(multiplier.await_tile()), 0);
        if (warp / 4 * HopperPlan::kWarpgroupRows >= rows) {
          multiplier.skip_tile(writer);
          await_terms();
          ptx::mbarrier_arrive(shared_.terms_empty());
          return;
        }
      }
      Sums<kColumns> sums;
      Origin origin;
      multiplier.sum_tile(sums, writer, [&] {
        await_terms();
        origin = shared_.origin();
        if constexpr (!kGrouped) origin.end_row = product_.a.count;
        writer.read_terms();
      });
      const bool has_totals = kGrouped || plan_.splits == 1 || join(sums, warp);
      if (has_totals && origin.row + 16 * warp < origin.end_row) {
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
    for (int unit = ptx::get_sreg_clusterid_x(); unit < unit_count_; unit += plan_.clusters) {
      function(unit, unit + plan_.clusters >= unit_count_);
    }
  }

  __device__ __forceinline__ Origin origin_of(int unit) const {
    const TilePlace<int> place = scheduler_.place(plan_.units, unit);
    return plan_.origin(place, rows_of(place.group), rank());
  }

  __device__ __forceinline__ GroupRows rows_of(int group) const {
    return scheduler_.rows(group, product_.a.count);
  }

  /// Returns once global memory may be touched. The divisions that find a tile take hundreds of
  /// cycles, so those for the first tile are done while the previous kernel ends, and the warps
  /// that multiply are told their tile with its terms.
  __device__ __forceinline__ Origin start_tile(int unit) const {
    Origin origin = origin_of(unit);
    asm volatile("" : "+r"(origin.row), "+r"(origin.column), "+r"(origin.row_class));
    gpu::await_previous_kernel();
    if (plan_.prefetched_bytes == 0) gpu::admit_next_kernel();
    return origin;
  }

  __device__ __forceinline__ bool join(Sums<kColumns>& sums, int warp) const {
    if constexpr (kColumns <= HopperPlan::kWidestSplitTile) {
      if (warp < plan_.loaded_warps()) {
        return join_splits<typename Mma::Sum>(sums, shared_, plan_, warp, split());
      }
    }
    return false;
  }

  /// A cluster's blocks either share operands or split K, so one of these two is 0.
  __device__ int rank() const { return ptx::get_sreg_cluster_ctarank() - split(); }
  __device__ int split() const {
    return !kGrouped && kColumns <= HopperPlan::kWidestSplitTile
               ? ptx::get_sreg_cluster_ctarank() & (plan_.splits - 1)
               : 0;
  }
  __device__ int k_bytes() const { return plan_.k_bytes; }

  SharedMemory<Epilogue, kColumns> shared_;
  const Operands& operands_;
  const Product& product_;
  const HopperPlan& plan_;
  Scheduler scheduler_;
  const Hook& hook_;
  const Epilogue& epilogue_;
  int unit_count_ = 0;
};

template <class Mma, int kColumns, class Scheduler, class Hook, class Epilogue>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    product_kernel(const __grid_constant__ Operands operands,
                   const __grid_constant__ Product product,
                   const __grid_constant__ Scheduler scheduler, const __grid_constant__ Hook hook,
                   const __grid_constant__ Epilogue epilogue) {
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) char shared[];
  Block<Mma, kColumns, Scheduler, Hook, Epilogue> block(shared, operands, product, scheduler, hook,
                                                        epilogue);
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

template <class Mma, int kColumns, class Scheduler, class Hook, class Epilogue>
void launch_product(const Product& product, const Scheduler& scheduler, const Hook& hook,
                    const Epilogue& epilogue, const Queue& queue) {
  constexpr auto kKernel = product_kernel<Mma, kColumns, Scheduler, Hook, Epilogue>;
  const HopperPlan& plan = product.plan.hopper;
  gpu::allow_all_shared_memory<kKernel>(queue.caps);

  const int64_t out_bytes = size_of(product.out.dtype);
  Rows b = product.b;
  if constexpr (Scheduler::kGrouped) b.count += (scheduler.groups - 1) * scheduler.b_rows_apart;
  const auto describe_b = [&](int64_t rows, int64_t classes) {
    const int64_t width = (classes - 1) * b.pitch_bytes + b.length;
    return describe_matrix({b.data, b.dtype, rows, width, plan.classes * b.pitch_bytes},
                           kColumns / plan.cluster_rows);
  };
  Operands operands{
      describe_matrix(plan.classes > 1 ? product.prepared_a : product.a, plan.box_rows),
      {describe_b(b.count / plan.classes, plan.classes)}};
  if (b.count % plan.classes != 0) {
    operands.b[1] = describe_b(b.count / plan.classes + 1, b.count % plan.classes);
  }
  operands.stores_pieces = !WritesBits<Epilogue> && plan.classes == 1 &&
                           product.out.rows_aligned(16) && product.out.length * out_bytes % 16 == 0;
  operands.stores_by_tma = operands.stores_pieces && kColumns * out_bytes % 128 == 0;
  if (operands.stores_by_tma) operands.out = describe_matrix(product.out, 16);
  const gpu::Grid grid{.blocks = plan.blocks,
                       .threads = (1 + plan.warpgroups) * kWarpgroupThreads,
                       .shared_bytes = plan.shared_bytes,
                       .cluster_blocks = plan.cluster_blocks()};
  gpu::launch(kKernel, gpu::starting_early(grid, queue), queue.stream, operands, product, scheduler,
              hook, epilogue);
}

/// Compiles a kernel for each of the family's widths, and launches the one that the plan names.
template <WarpgroupMma Mma, const KernelTraits& kTraits, int kColumns = TileWidths::kStep>
void run_product(const Product& product, const TileScheduler auto& scheduler,
                 const BlockHook auto& hook, const ProductEpilogue auto& epilogue,
                 const Queue& queue) {
  if constexpr (kColumns <= TileWidths::kMost) {
    constexpr bool kGrouped = std::remove_cvref_t<decltype(scheduler)>::kGrouped;
    if constexpr ((kGrouped ? kTraits.group_widths : kTraits.widths).contains(kColumns)) {
      if (product.plan.hopper.tile_columns == kColumns) {
        return launch_product<Mma, kColumns>(product, scheduler, hook, epilogue, queue);
      }
    }
    run_product<Mma, kTraits, kColumns + TileWidths::kStep>(product, scheduler, hook, epilogue,
                                                            queue);
  } else {
    throw Error("rabbet", "no kernel has tiles of ", product.plan.hopper.tile_columns, " columns.");
  }
}

}  // namespace rabbet::detail::sm90
