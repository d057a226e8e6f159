rabbet_sources(
  HOST op.cpp
  CPU sinkhorn_cpu.cpp gates_cpu.cpp
  PORTABLE sinkhorn_backward_cuda.cu
  OVERLAPPING sinkhorn_cuda.cu)
