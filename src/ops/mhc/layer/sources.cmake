rabbet_sources(
  HOST op.cpp
  CPU layer_cpu.cpp
  PORTABLE layer_backward_cuda.cu project_backward_cuda.cu general_project_backward_cuda.cu
  OVERLAPPING layer_cuda.cu project_cuda.cu general_project_cuda.cu)
