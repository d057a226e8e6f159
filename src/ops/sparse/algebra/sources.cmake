rabbet_sources(
  HOST op.cpp steps.cpp
  CPU dense_cpu.cpp product_cpu.cpp transpose_cpu.cpp
  PORTABLE dense_cuda.cu outer_cuda.cu product_cuda.cu transpose_cuda.cu)
