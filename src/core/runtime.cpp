#include "rabbet/runtime.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include "core/backend.h"
#include "cpu/isa.h"
#include "cuda/device.h"

namespace rabbet {
namespace detail {
namespace {

Isa capped_isa(const char* limit) {
  const std::string_view name = limit == nullptr ? "" : limit;
  if (name.empty()) return cpu::best_isa();
  const auto names = cpu::isa_names();
  std::string expected;
  for (size_t i = 0; i < names.size(); ++i) {
    if (name == names[i]) return cpu::best_isa(static_cast<Isa>(i));
    if (i > 0) expected += i + 1 == names.size() ? " or " : ", ";
    expected += names[i];
  }
  throw ValueError("rabbet", "RABBET_CPU_ISA is '", name, "'; expected ", expected, ".");
}

bool allows_hopper(const char* limit) {
  const std::string_view name = limit == nullptr ? "" : limit;
  if (name.empty() || name == "hopper") return true;
  if (name == "portable") return false;
  throw ValueError("rabbet", "RABBET_CUDA_PATH is '", name, "'; expected portable or hopper.");
}

std::atomic<Isa>& isa_in_use() {
  static std::atomic<Isa> isa{capped_isa(std::getenv("RABBET_CPU_ISA"))};
  return isa;
}

std::atomic<bool>& hopper_allowed() {
  static std::atomic<bool> allowed{allows_hopper(std::getenv("RABBET_CUDA_PATH"))};
  return allowed;
}

bool runs_hopper(const gpu::Properties& gpu) {
  return gpu.compute_capability == 90 && hopper_allowed();
}

/// RABBET_GPUS lists the compute capabilities of a build that is not for all of them.
bool has_kernels_for([[maybe_unused]] const gpu::Properties& gpu) {
#ifdef RABBET_GPUS
  constexpr int kBuilt[] = {RABBET_GPUS};
  return std::ranges::count(kBuilt, gpu.compute_capability) > 0;
#else
  return true;
#endif
}

}  // namespace

void limit_paths(const char* cpu_isa, const char* cuda_path) {
  isa_in_use() = capped_isa(cpu_isa);
  hopper_allowed() = allows_hopper(cuda_path);
}

DeviceCaps device_caps(const char* op, Device device) {
  if (!device.is_cuda()) return {.isa = isa_in_use()};
  if (!cuda_built()) {
    throw ValueError(op, "the arguments are on ", device,
                     ", but this rabbet was built without CUDA; install it again with nvcc on "
                     "PATH, or pass CPU arrays.");
  }
  const auto& gpus = gpu::all_properties();
  if (device.index < 0 || device.index >= static_cast<int>(gpus.size())) {
    throw ValueError(op, "the arguments are on ", device, ", but CUDA finds ", gpus.size(),
                     " GPUs; rabbet needs a driver that supports the CUDA it was built with.");
  }
  const gpu::Properties& gpu = gpus[device.index];
  if (gpu.compute_capability < gpu::kOldestComputeCapability) {
    throw ValueError(op, device, " is sm_", gpu.compute_capability, "; expected sm_",
                     gpu::kOldestComputeCapability, " or later.");
  }
  if (!has_kernels_for(gpu)) {
    throw ValueError(op, device, " is sm_", gpu.compute_capability,
                     ", but this rabbet was built for other GPUs; install it again with that one "
                     "in RABBET_GPUS, or without that option.");
  }
  return {
      .cuda = true, .hopper = runs_hopper(gpu), .sm_count = gpu.sm_count, .index = device.index};
}

}  // namespace detail

const char* version() { return RABBET_VERSION; }

const char* cpu_isa() {
  return detail::cpu::isa_names()[static_cast<int>(detail::isa_in_use().load())];
}

bool cuda_built() {
#ifdef RABBET_WITH_CUDA
  return true;
#else
  return false;
#endif
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found{{Device::cpu(), detail::cpu::processor_name(), cpu_isa()}};
  int index = 0;
  for (const auto& gpu : detail::gpu::all_properties()) {
    const char* path = detail::runs_hopper(gpu) ? "hopper" : "portable";
    if (gpu.compute_capability < detail::gpu::kOldestComputeCapability ||
        !detail::has_kernels_for(gpu)) {
      path = "unsupported";
    }
    found.push_back({Device::cuda(index++), gpu.name, path});
  }
  return found;
}

}  // namespace rabbet
