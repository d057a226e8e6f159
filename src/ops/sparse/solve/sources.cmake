rabbet_sources(
  HOST cg.cpp op.cpp system.cpp
  CPU solve_cpu.cpp
  PORTABLE solve_cuda.cu)
