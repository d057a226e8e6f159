rabbet_sources(
  HOST op.cpp
  CPU structure_cpu.cpp sum_cpu.cpp
  PORTABLE structure_cuda.cu sum_cuda.cu
  OVERLAPPING sort_cuda.cu)
