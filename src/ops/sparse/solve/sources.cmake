rabbet_sources(
  HOST op.cpp
  CPU solve_cpu.cpp
  PORTABLE solve_cuda.cu)
