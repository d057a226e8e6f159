rabbet_sources(HOST op.cpp plan.cpp OVERLAPPING token_cuda.cu PYTHON bind.cpp)
