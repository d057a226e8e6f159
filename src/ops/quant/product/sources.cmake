rabbet_sources(
  HOST op.cpp
  CPU product_cpu.cpp
  AMX product_amx.cpp
  PORTABLE product_cuda.cu
  FLOAT8 float8_cuda.cu
  HOPPER float8_sm90.cu product_sm90.cu)
