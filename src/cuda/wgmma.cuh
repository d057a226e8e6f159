// The warpgroup matrix instruction, which cuda::ptx does not wrap.
#pragma once

#include <cstdint>

namespace rabbet::detail::sm90 {

/// The four warps that run one wgmma together.
inline constexpr int kWarpgroupThreads = 128;

/// Describes rows of 128 bytes in shared memory, as TMA's 128-byte swizzle leaves them. Adding 2
/// moves on by the 32 bytes that one instruction takes from each row.
__device__ __forceinline__ uint64_t describe_operand(uint32_t shared_address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | uint64_t{1} << 16 | (shared_address & 0x3ffff) >> 4;
}

/// What moves an operand's description on by so many bytes.
__device__ __forceinline__ uint32_t descriptor_step(uint32_t bytes) { return bytes / 16; }

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Returns when at most kPending committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Stops the compiler from moving uses of the sums across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&sums)[kCount]) {
#pragma unroll
  for (uint32_t& sum : sums) asm volatile("" : "+r"(sum)::"memory");
}

/// Goes before a loop whose first wgmma overwrites the sums. If they have no value by then, CUDA
/// 12's ptxas gives them one inside the loop, and then waits after every wgmma.
template <int kCount>
__device__ __forceinline__ void begin_sums([[maybe_unused]] uint32_t (&sums)[kCount]) {
#if __CUDACC_VER_MAJOR__ < 13
#pragma unroll
  for (uint32_t& sum : sums) sum = 0;
  pin(sums);
#endif
}

// clang-format off
#define RABBET_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define RABBET_NAMES_16 RABBET_NAMES_8 \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RABBET_NAMES_24 RABBET_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23"
#define RABBET_NAMES_32 RABBET_NAMES_24 \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define RABBET_NAMES_48 RABBET_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define RABBET_NAMES_64 RABBET_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RABBET_NAMES_96 RABBET_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define RABBET_NAMES_128 RABBET_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define RABBET_SUMS_8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
  "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define RABBET_SUMS_16(i) RABBET_SUMS_8(i), RABBET_SUMS_8(i + 8)
#define RABBET_SUMS_24(i) RABBET_SUMS_16(i), RABBET_SUMS_8(i + 16)
#define RABBET_SUMS_32(i) RABBET_SUMS_16(i), RABBET_SUMS_16(i + 16)
#define RABBET_SUMS_48(i) RABBET_SUMS_32(i), RABBET_SUMS_16(i + 32)
#define RABBET_SUMS_64(i) RABBET_SUMS_32(i), RABBET_SUMS_32(i + 32)
#define RABBET_SUMS_96(i) RABBET_SUMS_64(i), RABBET_SUMS_32(i + 64)
#define RABBET_SUMS_128(i) RABBET_SUMS_64(i), RABBET_SUMS_64(i + 64)

// d = a * b + (accumulate ? d : 0) for a tile of 64 x `columns`, 32 bytes deep. Mma::kWgmma names
// the depth and types, as "k32.s32.s8.s8". The float forms end in two more operands, the signs of
// a and b, which Mma::kSigns spells. The macro's last five arguments are the numbers that the asm
// statement's inputs get, after the sums.
#define RABBET_DEFINE_WGMMA(columns, sums, a_at, b_at, accumulate_at, name_at, signs_at)    \
  template <class Mma>                                                                      \
  __device__ __forceinline__ void wgmma(uint32_t (&d)[sums], uint64_t a, uint64_t b,        \
                                        bool accumulate) {                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #accumulate_at ", 0;"                   \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "%" #name_at                  \
                 " {" RABBET_NAMES_##sums "}, %" #a_at ", %" #b_at ", p%" #signs_at "; }"   \
                 : RABBET_SUMS_##sums(0)                                                    \
                 : "l"(a), "l"(b), "r"(int{accumulate}), "C"(Mma::kWgmma), "C"(Mma::kSigns)); \
  }

RABBET_DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12)
RABBET_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20)
RABBET_DEFINE_WGMMA(48, 24, 24, 25, 26, 27, 28)
RABBET_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36)
RABBET_DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52)
RABBET_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68)
RABBET_DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100)
RABBET_DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132)
// clang-format on

}  // namespace rabbet::detail::sm90
