rabbet_sources(
  HOST operands.cpp
  CPU gather_cpu.cpp
  PORTABLE gather_cuda.cu
  PYTHON bind.cpp)
