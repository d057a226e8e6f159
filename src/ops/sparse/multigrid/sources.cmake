rabbet_sources(
  HOST build.cpp cycle.cpp memory.cpp op.cpp
  PORTABLE multigrid_cuda.cu)
