rabbet_sources(
  HOST sinkhorn_op.cpp layer_op.cpp
  CPU sinkhorn_cpu.cpp gates_cpu.cpp layer_cpu.cpp
  PORTABLE sinkhorn_backward_cuda.cu layer_backward_cuda.cu project_backward_cuda.cu general_cuda.cu
  OVERLAPPING sinkhorn_cuda.cu layer_cuda.cu project_cuda.cu
  PYTHON bind.cpp)
