rabbet_sources(
  HOST op.cpp
  PORTABLE product_cuda.cu transpose_cuda.cu)
