rabbet_sources(
  HOST assembly_op.cpp matrix_op.cpp operands.cpp solve_op.cpp
  CPU solve_cpu.cpp structure_cpu.cpp values_cpu.cpp
  PORTABLE product_cuda.cu solve_cuda.cu structure_cuda.cu transpose_cuda.cu values_cuda.cu
  OVERLAPPING sort_cuda.cu
  PYTHON bind.cpp)
