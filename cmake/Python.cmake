# The module rabbet._C.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# nanobind ignores STABLE_ABI before Python 3.12.
nanobind_add_module(_C STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN rabbet
  ${rabbet_PYTHON_sources})
rabbet_internal(_C)
rabbet_precompile(_C nanobind/nanobind.h rabbet/tensor.h optional variant vector)
target_link_libraries(_C PRIVATE rabbet)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # The static CUDA runtime and CUB must not bind to, or be bound to by, a framework's own copies.
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _C LIBRARY DESTINATION rabbet COMPONENT python)

# A wheel must load on a machine with no libgomp. auditwheel would add a renamed copy, which would
# start a second pool of threads beside PyTorch's. Under its own name, the loader uses whichever of
# the two copies a process loads first.
if(RABBET_BUNDLE_OPENMP)
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} libgomp)
  install(FILES ${libgomp} DESTINATION rabbet/_libs RENAME libgomp.so.1 COMPONENT python)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/_libs")
endif()
