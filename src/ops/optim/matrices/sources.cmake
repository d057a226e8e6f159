rabbet_sources(HOST op.cpp CPU cpu.cpp OVERLAPPING cuda.cu PYTHON bind.cpp)
