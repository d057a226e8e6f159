rabbet_sources(
  HOST operands.cpp
  CPU values_cpu.cpp
  PORTABLE values_cuda.cu
  PYTHON bind.cpp)
