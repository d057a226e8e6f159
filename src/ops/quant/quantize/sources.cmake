rabbet_sources(HOST op.cpp CPU quantize_cpu.cpp OVERLAPPING quantize_cuda.cu PYTHON bind.cpp)
