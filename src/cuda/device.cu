#include "cuda/device.h"
#include "cuda/driver.cuh"
#include "cuda/survey.h"

namespace rabbet::detail::gpu {

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query a stream");
  return status != cudaStreamCaptureStatusNone;
}

void order_streams(void* earlier, void* later) {
  cudaEvent_t event;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  cudaError_t status = cudaEventRecord(event, static_cast<cudaStream_t>(earlier));
  if (status == cudaSuccess) status = cudaStreamWaitEvent(static_cast<cudaStream_t>(later), event);
  cudaEventDestroy(event);  // CUDA frees it only once the stream has reached it.
  check_cuda(status, "order two streams");
}

void call_when_reached(void* stream, void (*function)(void*), void* data) {
  check_cuda(cudaLaunchHostFunc(static_cast<cudaStream_t>(stream), function, data),
             "queue a callback");
}

// The guard saves and restores the thread's CUDA context, and not its device index. A new thread
// reports index 0 but has no context. Driver calls would fail in that state, and restoring index 0
// afterwards would create a context on a GPU that the caller never used.
DeviceGuard::DeviceGuard(Device device) {
  if (!device.is_cuda()) return;
  static auto* const get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext previous = nullptr;
  get_context(&previous);
  if (previous != nullptr) {
    if (survey().gpus.size() == 1) return;
    int current = 0;
    check_cuda(cudaGetDevice(&current), "find the current GPU");
    if (current == device.index) return;
  }
  check_cuda(cudaSetDevice(device.index), "select a GPU");
  previous_context_ = previous;
}

DeviceGuard::~DeviceGuard() {
  if (previous_context_ == nullptr) return;
  static auto* const set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  set_context(static_cast<CUcontext>(previous_context_));
}

}  // namespace rabbet::detail::gpu
