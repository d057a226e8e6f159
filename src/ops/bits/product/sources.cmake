rabbet_sources(
  HOST op.cpp
  CPU pack_cpu.cpp
  POPCOUNT product_cpu.cpp
  PORTABLE pack_cuda.cu product_cuda.cu thin_cuda.cu
  OVERLAPPING popcounts_cuda.cu
  HOPPER product_sm90.cu
  PYTHON bind.cpp)
