// As much of libcuda.so.1 as rabbet.info() calls. Like the real one, it reads CUDA_VISIBLE_DEVICES
// when it starts, and cannot be used in a child that was forked after that.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kNotInitialized = 3;
constexpr int kNoDevice = 100;
constexpr int kCapabilities[] = {90, 75, 86};

pid_t started_by = 0;
int visible[3];
int visible_count = 0;

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) {
  *version = std::atoi(std::getenv("MOCK_VERSION"));
  return 0;
}

int cuInit(unsigned /*flags*/) {
  if (started_by != 0) return started_by == getpid() ? 0 : kNotInitialized;
  const char* selected = std::getenv("CUDA_VISIBLE_DEVICES");
  for (const char* digit = selected; *digit != '\0'; ++digit) {
    if (*digit != ',') visible[visible_count++] = *digit - '0';
  }
  if (visible_count == 0) return kNoDevice;
  started_by = getpid();
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = visible_count;
  return started_by == getpid() ? 0 : kNotInitialized;
}

int cuDeviceGet(int* device, int index) {
  *device = visible[index];
  return 0;
}

int cuDeviceGetName(char* name, int length, int device) {
  std::snprintf(name, length, "Mock %d", kCapabilities[device]);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kMajor = 75;
  *value = attribute == kMajor ? kCapabilities[device] / 10 : kCapabilities[device] % 10;
  return 0;
}

int cuGetErrorString(int /*status*/, const char** text) {
  *text = "initialization error";
  return 0;
}
}
