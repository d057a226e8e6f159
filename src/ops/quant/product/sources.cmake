rabbet_sources(
  HOST op.cpp
  CPU product_cpu.cpp
  AMX product_amx.cpp
  PORTABLE float8_cuda.cu product_cuda.cu
  HOPPER float8_sm90.cu product_sm90.cu)
