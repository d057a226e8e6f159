// device.h for a build without nvcc.
#include "cuda/device.h"

namespace rabbet::detail::gpu {

const std::vector<Properties>& all_properties() {
  static const std::vector<Properties> none;
  return none;
}

bool is_capturing(void* /*stream*/) { return false; }

void order_streams(void* /*earlier*/, void* /*later*/) {}

DeviceGuard::DeviceGuard(Device /*device*/) {}
DeviceGuard::~DeviceGuard() = default;

}  // namespace rabbet::detail::gpu
