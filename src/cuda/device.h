// The CUDA runtime as host code sees it. Without nvcc, no_device.cpp stands in and has no GPUs.
#pragma once

#include "rabbet/tensor.h"

namespace rabbet::detail::gpu {

/// Whether work queued on the stream goes into a graph instead of running.
bool is_capturing(void* stream);

/// Work queued on `later` from now on waits for what `earlier` has been given so far.
void order_streams(void* earlier, void* later);

/// Has a thread of CUDA's call `function(data)` once the work now queued on the stream has run. The
/// function must make no CUDA call, and later work on the stream waits for it.
void call_when_reached(void* stream, void (*function)(void*), void* data);

/// Makes a GPU current for this thread until the end of the scope. Does nothing for the CPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();  // NOLINT(performance-trivially-destructible): only without CUDA
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  [[maybe_unused]] void* previous_context_ = nullptr;
};

}  // namespace rabbet::detail::gpu
