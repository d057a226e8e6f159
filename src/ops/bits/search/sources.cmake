rabbet_sources(
  HOST op.cpp plan.cpp run.cpp select.cpp
  CPU rescore_cpu.cpp
  POPCOUNT search_cpu.cpp
  PORTABLE scan_cuda.cu options_cuda.cu rescore_cuda.cu
  OVERLAPPING held_cuda.cu staged_cuda.cu short_rows_cuda.cu few_codes_cuda.cu merge_cuda.cu
  HOPPER scan_sm90.cu sieve_sm90.cu
  PYTHON bind.cpp)
