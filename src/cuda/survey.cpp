#include "cuda/survey.h"

#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <optional>

// The driver's function of this name. The library is opened at run time, so that rabbet also loads
// on a machine that has none.
#define RABBET_DRIVER(name) reinterpret_cast<decltype(&(name))>(dlsym(driver_library(), #name))

namespace rabbet::detail::gpu {
namespace {

void* driver_library() {
  static void* const kLibrary = dlopen("libcuda.so.1", RTLD_NOW);
  return kLibrary;
}

/// CUDA writes 12.4 as 12040.
std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

/// What is wrong with the driver, of the things that show before it is started.
std::optional<std::string> driver_problem() {
  int version = 0;
  if (driver_library() == nullptr || RABBET_DRIVER(cuDriverGetVersion)(&version) != CUDA_SUCCESS) {
    return "no NVIDIA driver was found (libcuda.so.1); install one, or give the container a GPU";
  }
  // A driver runs the code of every toolkit that has its major version.
  if (version / 1000 >= CUDA_VERSION / 1000) return std::nullopt;
  return "the NVIDIA driver supports CUDA " + version_name(version) +
         ", but this rabbet was built with CUDA " + version_name(CUDA_VERSION) +
         "; update the driver";
}

/// What the driver says. It holds no pointers, so that a child can write it for its parent.
struct Answer {
  static constexpr int kMostGpus = 128;

  CUresult status;
  int count;
  Properties gpus[kMostGpus];
  bool complete;
};

CUresult describe(int index, Properties& gpu) {
  CUdevice device = 0;
  CUresult status = RABBET_DRIVER(cuDeviceGet)(&device, index);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    if (status == CUDA_SUCCESS) status = RABBET_DRIVER(cuDeviceGetAttribute)(&value, which, device);
    return value;
  };
  gpu.compute_capability = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10;
  gpu.compute_capability += attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  gpu.sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  if (status != CUDA_SUCCESS) return status;
  return RABBET_DRIVER(cuDeviceGetName)(gpu.name, sizeof(gpu.name), device);
}

void start_and_ask(Answer& answer) {
  answer.status = RABBET_DRIVER(cuInit)(0);
  if (answer.status == CUDA_SUCCESS) answer.status = RABBET_DRIVER(cuDeviceGetCount)(&answer.count);
  answer.count = std::min(answer.count, Answer::kMostGpus);
  for (int index = 0; index < answer.count && answer.status == CUDA_SUCCESS; ++index) {
    answer.status = describe(index, answer.gpus[index]);
  }
  answer.complete = true;
}

Survey explain(const Answer& answer) {
  if (answer.status == CUDA_SUCCESS && answer.count > 0) {
    return {{answer.gpus, answer.gpus + answer.count}, ""};
  }
  if (answer.status == CUDA_SUCCESS || answer.status == CUDA_ERROR_NO_DEVICE) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible == nullptr) return {{}, "the NVIDIA driver finds no GPU"};
    return {{}, "CUDA_VISIBLE_DEVICES is '" + std::string(visible) + "', which selects no GPU"};
  }
  const char* cause = nullptr;
  RABBET_DRIVER(cuGetErrorString)(answer.status, &cause);
  std::string problem = "the NVIDIA driver failed to start: ";
  problem += cause != nullptr ? cause : "error " + std::to_string(answer.status);
  if (answer.status == CUDA_ERROR_NOT_INITIALIZED) {
    problem += "; if this process was forked from one that had used CUDA, spawn it instead";
  }
  return {{}, problem};
}

/// Only the driver knows how it numbers the GPUs and what CUDA_VISIBLE_DEVICES selects, and it says
/// so only once started. So a short-lived child starts it. There is no result if that child fails.
std::optional<Survey> survey_in_a_child() {
  void* shared =
      mmap(nullptr, sizeof(Answer), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return std::nullopt;
  Answer& answer = *static_cast<Answer*>(shared);
  const pid_t child = fork();
  if (child == 0) {
    // A lock that another thread held at the fork is never released here, so there is a deadline.
    constexpr unsigned kSeconds = 60;
    std::signal(SIGALRM, SIG_DFL);
    alarm(kSeconds);
    start_and_ask(answer);
    _exit(0);
  }
  while (child > 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  auto found = answer.complete ? std::optional(explain(answer)) : std::nullopt;
  munmap(shared, sizeof(Answer));
  return found;
}

/// Whether compute-sanitizer or one of NVIDIA's profilers started this program. Such a tool hooks
/// the start of the driver, and compute-sanitizer hangs when that happens in a child instead.
bool runs_under_a_tool() {
  constexpr const char* kSetByTools[] = {"NV_SANITIZER_INJECTION_PORT_BASE",
                                         "CUDA_INJECTION64_PATH",
                                         "NV_COMPUTE_PROFILER_PERFWORKS_DIR"};
  return std::ranges::any_of(kSetByTools,
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

/// All that a child's answer depends on. Until the driver starts, a program may change any of it.
std::string circumstances() {
  std::string all = std::to_string(getpid());
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}) {
    const char* value = std::getenv(name);
    all += value == nullptr ? "\n" : "\n=" + std::string(value);
  }
  return all;
}

}  // namespace

const Survey& survey() {
  static const Survey kFound = [] {
    if (const auto problem = driver_problem()) return Survey{{}, *problem};
    Answer answer{};
    start_and_ask(answer);
    return explain(answer);
  }();
  return kFound;
}

Survey survey_without_starting() {
  if (runs_under_a_tool()) return survey();
  if (const auto problem = driver_problem()) return {{}, *problem};
  int count = 0;
  const bool started = RABBET_DRIVER(cuDeviceGetCount)(&count) == CUDA_SUCCESS;
  if (started) return survey();

  // Starting the driver takes up to seconds, so the last answer is kept.
  static std::mutex mutex;
  static std::string asked_in;
  static std::optional<Survey> last;
  const std::scoped_lock lock(mutex);
  if (const std::string now = circumstances(); now != asked_in) {
    last = survey_in_a_child();
    asked_in = now;
  }
  return last ? *last : survey();
}

}  // namespace rabbet::detail::gpu
