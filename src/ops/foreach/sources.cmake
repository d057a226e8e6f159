rabbet_sources(
  HOST op.cpp
  CPU cpu.cpp functions_cpu.cpp
  PORTABLE cuda.cu functions_cuda.cu
  PYTHON bind.cpp)
