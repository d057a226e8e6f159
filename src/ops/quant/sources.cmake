rabbet_sources(PYTHON bind.cpp)
