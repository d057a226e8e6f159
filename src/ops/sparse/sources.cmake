rabbet_sources(
  HOST operands.cpp
  CPU gather_cpu.cpp
  PORTABLE for_each_cuda.cu gather_cuda.cu
  PYTHON bind.cpp)
