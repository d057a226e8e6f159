// Runs one test body on every path of every device, with buffers of exactly the size asked for, so
// that the sanitizers see any step past an end.
#pragma once

#include <gtest/gtest.h>

#ifdef RABBET_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "core/backend.h"
#include "cpu/isa.h"
#include "cuda/survey.h"
#include "rabbet/runtime.h"
#include "rabbet/tensor.h"

namespace rabbet::test {

/// Only the int8 product has kernels for every instruction set, and needs `with_every_isa`.
inline std::vector<std::string> every_path(bool with_every_isa = false) {
  const auto all = detail::cpu::isa_names();
  const auto main = detail::cpu::main_isa_names();
  const std::string best = all[static_cast<int>(detail::cpu::best_isa())];
  std::vector<std::string> paths;
  for (const std::string isa : all) {
    if (with_every_isa || isa == best || std::ranges::count(main, isa) > 0) paths.push_back(isa);
  }
  paths.insert(paths.end(), {"portable", "hopper"});
  return paths;
}

inline std::shared_ptr<char> allocate([[maybe_unused]] Device device, size_t bytes) {
#ifdef RABBET_WITH_CUDA
  if (device.is_cuda()) {
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, bytes), cudaSuccess);
    return {static_cast<char*>(memory), cudaFree};
  }
#endif
  return {new char[bytes], std::default_delete<char[]>()};
}

inline void transfer([[maybe_unused]] Device device, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
#ifdef RABBET_WITH_CUDA
  if (device.is_cuda()) {
    EXPECT_EQ(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), cudaSuccess);
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

template <class T>
std::vector<T> random_integers(int64_t count, int low, int high, unsigned seed = 0) {
  std::mt19937 engine(seed + count);
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>(std::uniform_int_distribution(low, high)(engine));
  return values;
}

class OnEveryPath : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const std::string& path = GetParam();
    const bool on_gpu = path == "portable" || path == "hopper";
    detail::limit_paths(on_gpu ? "" : path.c_str(), on_gpu ? path.c_str() : "");
    detail::gpu::survey();  // Once CUDA is started, devices() needs no child process.
    for (const DeviceInfo& info : devices()) {
      device = info.device;
      if (info.path == path) return;
    }
    GTEST_SKIP() << "this machine has no " << path << " path";
  }
  void TearDown() override { detail::limit_paths("", ""); }

  template <class T>
  TensorView put(const std::vector<T>& values, const Dims& shape) {
    const auto& memory = buffers_.emplace_back(allocate(device, values.size() * sizeof(T)));
    transfer(device, memory.get(), values.data(), values.size() * sizeof(T));
    return {reinterpret_cast<T*>(memory.get()), shape, device};
  }

  template <class T>
  TensorView put(const std::vector<T>& values) {
    return put(values, {std::ssize(values)});
  }

  /// An output, filled with a value that no test expects.
  template <class T>
  TensorView poisoned(const Dims& shape) {
    return put(std::vector<T>(TensorView(nullptr, DType::kInt8, shape).numel(), T(-99)), shape);
  }

  /// The first `count` elements of a dense view, or all of them.
  template <class T>
  [[nodiscard]] std::vector<T> get(const TensorView& view, int64_t count = -1) const {
    std::vector<T> values(count < 0 ? view.numel() : count);
    transfer(device, values.data(), view.data, values.size() * sizeof(T));
    return values;
  }

  /// The workspace starts at an odd address, as the contract allows.
  Context context(size_t bytes) {
    return {device, nullptr, buffers_.emplace_back(allocate(device, bytes + 1)).get() + 1, bytes};
  }

  template <class Args>
  void run(size_t (*workspace)(const Args&), void (*op)(const Args&, const Context&),
           const Args& args) {
    op(args, context(workspace(args)));
  }

  Device device;

 private:
  std::vector<std::shared_ptr<char>> buffers_;
};

}  // namespace rabbet::test

/// Runs the tests of a class derived from OnEveryPath on each instruction set and GPU path.
#define RABBET_ON_EVERY_PATH(Suite, ...)                                                        \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(::rabbet::test::every_path(__VA_ARGS__)), \
                           [](const auto& instance) { return instance.param; })

// NOLINTBEGIN(bugprone-macro-parentheses): `Suite` names a class
#define RABBET_SUITE(Suite, ...)                       \
  class Suite : public ::rabbet::test::OnEveryPath {}; \
  RABBET_ON_EVERY_PATH(Suite, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)
