rabbet_sources(
  HOST build.cpp cycle.cpp galerkin_host.cpp memory.cpp narrow.cpp op.cpp
  CPU relax_cpu.cpp
  PORTABLE multigrid_cuda.cu
  OVERLAPPING relax_cuda.cu)
