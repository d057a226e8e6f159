rabbet_sources(HOST op.cpp plan.cpp CPU quantize_cpu.cpp OVERLAPPING quantize_cuda.cu PYTHON bind.cpp)
