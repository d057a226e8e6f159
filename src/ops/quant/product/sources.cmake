rabbet_sources(
  HOST op.cpp
  CPU float8_cpu.cpp
  INT8 int8_cpu.cpp
  PORTABLE product_cuda.cu
  FLOAT8 float8_cuda.cu
  HOPPER float8_sm90.cu product_sm90.cu)
