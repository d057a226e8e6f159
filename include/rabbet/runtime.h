// What the library was built with, and what it uses on this machine.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rabbet/tensor.h"

namespace rabbet {

/// Such as "0.1.0".
const char* version();

/// The CPU path in use. From the slowest, it is "baseline", "avx2", "avxvnni", "avx512vnni",
/// "avx512" or "amx" on x86, and "baseline" or "dotprod" on Arm. It is the best that the processor
/// runs, capped by the environment variable RABBET_CPU_ISA. Throws ValueError if that names no
/// path.
const char* cpu_isa();

/// Threads that a CPU operator uses: OpenMP's number (so OMP_NUM_THREADS) until set_num_threads
/// is called. Always 1 in a child that was forked after rabbet was loaded, where OpenMP's pool
/// would hang.
int num_threads();

/// Applies to calls from every thread. Throws ValueError unless 1 <= n <= 1024.
void set_num_threads(int64_t n);

/// Whether the library was built with nvcc.
bool cuda_built();

struct DeviceInfo {
  Device device;
  std::string name;
  /// The CPU's is cpu_isa(). A GPU's is "hopper", "portable" (also under
  /// RABBET_CUDA_PATH=portable) or "unsupported" (older than sm_80, or left out of RABBET_GPUS).
  std::string path;
};

/// The CPU, then every GPU that CUDA_VISIBLE_DEVICES selects, in CUDA's order. It does not start
/// CUDA in this process, so a child that is forked afterwards can still use the GPUs. Unless CUDA
/// is started already, the first call asks the driver from a short-lived child process.
std::vector<DeviceInfo> devices();

/// Why devices() lists no GPU, or an unsupported one, and what to do about it. Otherwise empty.
std::string gpu_problem();

}  // namespace rabbet
