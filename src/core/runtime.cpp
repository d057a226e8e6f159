#include "rabbet/runtime.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include "core/backend.h"
#include "cpu/isa.h"
#include "cuda/survey.h"

namespace rabbet {
namespace detail {
namespace {

/// The best instruction set that `limit`, a value of RABBET_CPU_ISA, allows on this processor.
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

/// Why this build cannot run on the GPU, as a phrase that follows the GPU's name; empty if it can.
std::string why_unsupported(const gpu::Properties& gpu) {
  const auto is = [&] { return " is sm_" + std::to_string(gpu.compute_capability); };
  if (gpu.compute_capability < gpu::kOldestComputeCapability) {
    return is() + "; expected sm_" + std::to_string(gpu::kOldestComputeCapability) + " or later";
  }
  // The build defines this as a list of compute capabilities, unless it is for all of them.
#ifdef RABBET_GPUS
  constexpr int kBuilt[] = {RABBET_GPUS};
  if (std::ranges::count(kBuilt, gpu.compute_capability) == 0) {
    std::string text = is() + ", but this rabbet was built for other GPUs (";
    for (const int& built : kBuilt)
      text += (&built == kBuilt ? "sm_" : ", sm_") + std::to_string(built);
    return text + "); install it again with that one in RABBET_GPUS, or without that option";
  }
#endif
  return {};
}

}  // namespace

void limit_paths(const char* cpu_isa, const char* cuda_path) {
  isa_in_use() = capped_isa(cpu_isa);
  hopper_allowed() = allows_hopper(cuda_path);
}

DeviceCaps device_caps(const char* op, Device device) {
  if (!device.is_cuda()) return {.isa = isa_in_use()};
  const auto& [gpus, problem] = gpu::survey();
  if (gpus.empty()) throw ValueError(op, "the arguments are on ", device, ", but ", problem, ".");
  if (device.index < 0 || device.index >= std::ssize(gpus)) {
    throw ValueError(op, "the arguments are on ", device, ", but CUDA finds ", gpus.size(),
                     " GPUs; expected an index below that.");
  }
  const gpu::Properties& gpu = gpus[device.index];
  if (const std::string why = why_unsupported(gpu); !why.empty()) {
    throw ValueError(op, device, why, ".");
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
  const auto survey = detail::gpu::survey_without_starting();
  for (const auto& gpu : survey.gpus) {
    const char* path = detail::runs_hopper(gpu) ? "hopper" : "portable";
    if (!detail::why_unsupported(gpu).empty()) path = "unsupported";
    found.push_back({Device::cuda(index++), gpu.name, path});
  }
  return found;
}

std::string gpu_problem() {
  const auto [gpus, problem] = detail::gpu::survey_without_starting();
  for (size_t index = 0; index < gpus.size(); ++index) {
    const std::string why = detail::why_unsupported(gpus[index]);
    if (!why.empty()) return "cuda:" + std::to_string(index) + why;
  }
  return problem;
}

}  // namespace rabbet
