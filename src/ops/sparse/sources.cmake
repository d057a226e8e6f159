rabbet_sources(
  HOST op.cpp
  CPU structure_cpu.cpp values_cpu.cpp
  PORTABLE sort_cuda.cu structure_cuda.cu values_cuda.cu
  PYTHON bind.cpp)
