// Which GPUs the CUDA driver offers, and if none, why. Without nvcc, no_device.cpp stands in.
#pragma once

#include <string>
#include <vector>

namespace rabbet::detail::gpu {

inline constexpr int kOldestComputeCapability = 80;

struct Properties {
  char name[256];
  int compute_capability;  ///< 90 for sm_90.
  int sm_count;
};

struct Survey {
  std::vector<Properties> gpus;  ///< By device index.
  std::string problem;           ///< Why there are none, and what to do; otherwise empty.
};

/// Starts the CUDA driver in this process, though it creates no context. From then on a child made
/// by fork cannot use CUDA, so this is for code that is about to use a GPU.
const Survey& survey();

/// The same answer, without starting the driver in this process.
Survey survey_without_starting();

}  // namespace rabbet::detail::gpu
