// device.h and survey.h for a build without nvcc.
#include "cuda/device.h"
#include "cuda/survey.h"

namespace rabbet::detail::gpu {

const Survey& survey() {
  static const Survey kNone{
      {}, "this rabbet was built without CUDA; install it again with nvcc 12.8 or later on PATH"};
  return kNone;
}

Survey survey_without_starting() { return survey(); }

bool is_capturing(void* /*stream*/) { return false; }

void order_streams(void* /*earlier*/, void* /*later*/) {}

void call_when_reached(void* /*stream*/, void (* /*function*/)(void*), void* /*data*/) {}

DeviceGuard::DeviceGuard(Device /*device*/) {}
DeviceGuard::~DeviceGuard() = default;

}  // namespace rabbet::detail::gpu
