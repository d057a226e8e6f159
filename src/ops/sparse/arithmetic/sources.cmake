rabbet_sources(
  HOST product.cpp product_host.cpp sums.cpp
  PORTABLE arithmetic_cuda.cu
  PYTHON bind.cpp)
