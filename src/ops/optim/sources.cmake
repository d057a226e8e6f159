rabbet_sources(
  HOST op.cpp
  CPU cpu.cpp
  PORTABLE cuda.cu
  PYTHON bind.cpp)
