rabbet_sources(
  HOST op.cpp
  CPU code_cpu.cpp
  PORTABLE code_cuda.cu
  PYTHON bind.cpp)
