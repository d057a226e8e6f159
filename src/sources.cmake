rabbet_sources(
  HOST core/check.cpp core/copy.cpp core/frame.cpp core/interrupt.cpp core/multi_tensor.cpp
    core/runtime.cpp core/tensor.cpp cpu/isa.cpp cpu/parallel.cpp product/plan.cpp
    product/plan_cpu.cpp product/portable_plan.cpp
  CPU cpu/copy.cpp
  PORTABLE cuda/device.cu
  OVERLAPPING cuda/copy.cu
  PYTHON python/arrays.cpp python/call.cpp python/dlpack.cpp python/module.cpp python/numpy.cpp
    python/torch.cpp)
