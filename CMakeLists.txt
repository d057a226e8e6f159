cmake_minimum_required(VERSION 3.25)
# pyproject.toml reads the version from this line.
project(rabbet VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
include(GNUInstallDirs)

set(RABBET_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO for when nvcc is found")
set(RABBET_GPUS all CACHE STRING "The GPUs to build for: all, or compute capabilities such as 86,90")
option(RABBET_PYTHON "Build the Python module" OFF)
option(RABBET_TESTS "Build the C++ tests" OFF)
option(RABBET_WERROR "Treat warnings as errors" OFF)
option(RABBET_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(RABBET_CCACHE ccache)
if(RABBET_CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With paths relative to the source, a second checkout finds what the first one compiled.
  set(CMAKE_CXX_COMPILER_LAUNCHER
    ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${RABBET_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

include(cmake/Cuda.cmake)
include(cmake/InstructionSets.cmake)
include(cmake/Kernels.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE source_lists CONFIGURE_DEPENDS src/sources.cmake)
foreach(source_list IN LISTS source_lists)
  include(${source_list})
endforeach()

add_library(rabbet STATIC ${rabbet_HOST_sources})
add_library(rabbet::rabbet ALIAS rabbet)
target_compile_features(rabbet PUBLIC cxx_std_20)
target_include_directories(rabbet PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(rabbet PRIVATE OpenMP::OpenMP_CXX)
rabbet_internal(rabbet)
rabbet_precompile(rabbet rabbet/tensor.h algorithm optional variant vector)

foreach(isa IN LISTS rabbet_isas)
  rabbet_cpu_kernels(${isa})
endforeach()

if(RABBET_WITH_CUDA)
  rabbet_gpu_kernels(portable ${rabbet_PORTABLE_sources})
  rabbet_gpu_kernels(overlapping ${rabbet_OVERLAPPING_sources})
  rabbet_gpu_kernels(float8 ${rabbet_FLOAT8_sources})
  if(RABBET_WITH_HOPPER)
    rabbet_gpu_kernels(hopper ${rabbet_HOPPER_sources})
  endif()
  if(NOT RABBET_GPUS STREQUAL "all")
    set_source_files_properties(src/core/runtime.cpp PROPERTIES
      COMPILE_DEFINITIONS RABBET_GPUS=${RABBET_GPUS})
  endif()
  target_sources(rabbet PRIVATE src/cuda/survey.cpp)
  target_link_libraries(rabbet PRIVATE CUDA::cudart_static)
else()
  target_sources(rabbet PRIVATE src/cuda/no_device.cpp)
endif()

if(RABBET_PYTHON)
  include(cmake/Python.cmake)
endif()
if(RABBET_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
include(cmake/Install.cmake)
