rabbet_sources(
  HOST cg.cpp op.cpp solver.cpp system.cpp unsymmetric.cpp vectors.cpp
  CPU solve_cpu.cpp
  PORTABLE solve_cuda.cu unsymmetric_cuda.cu
  PYTHON bind.cpp)
