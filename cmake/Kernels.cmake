# How rabbet's own sources are compiled: once for each CPU instruction set, or for a set of GPUs.

if(RABBET_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# What each sources.cmake under src/ calls, to list the files beside it by how they are compiled:
# once (HOST), for each instruction set (CPU), for AMX, for one of the kinds of GPU code in Cuda.cmake, or into
# the Python module.
function(rabbet_sources)
  set(kinds HOST CPU AMX PORTABLE OVERLAPPING HOPPER PYTHON)
  cmake_parse_arguments(listed "" "" "${kinds}" ${ARGN})
  foreach(kind IN LISTS kinds)
    list(TRANSFORM listed_${kind} PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
    set(rabbet_${kind}_sources ${rabbet_${kind}_sources} ${listed_${kind}} PARENT_SCOPE)
  endforeach()
endfunction()

# For a target that includes headers from src/.
function(rabbet_internal target)
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated)
  target_compile_definitions(${target} PRIVATE
    RABBET_VERSION="${PROJECT_VERSION}"
    $<$<BOOL:${RABBET_WITH_CUDA}>:RABBET_WITH_CUDA>
    $<$<BOOL:${RABBET_WITH_HOPPER}>:RABBET_WITH_HOPPER>)
  # No contraction: where a multiply-add is fused, the source says so. The other two flags change no
  # result, and let loops with square roots and selects vectorise.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>"
    $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${RABBET_WERROR}>>:-Werror>
    # CMake 3.25 does not know CUDA_STANDARD 20.
    $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>
    $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${RABBET_WERROR}>>:--Werror=all-warnings>)
endfunction()

function(rabbet_cpu_kernels isa)
  add_library(rabbet_${isa} OBJECT ${rabbet_${rabbet_source_list_${isa}}_sources})
  rabbet_internal(rabbet_${isa})
  target_compile_definitions(rabbet_${isa} PRIVATE RABBET_TARGET=${isa})
  # Optimised in every build type: what is not inlined could be shared between instruction sets.
  target_compile_options(rabbet_${isa} PRIVATE
    $<IF:$<BOOL:${RABBET_SANITIZE}>,-O1,-O3> ${rabbet_flags_${isa}})
  target_sources(rabbet PRIVATE $<TARGET_OBJECTS:rabbet_${isa}>)
endfunction()

function(rabbet_gpu_kernels kind)
  add_library(rabbet_${kind} OBJECT ${ARGN})
  rabbet_internal(rabbet_${kind})
  target_compile_definitions(rabbet_${kind} PRIVATE RABBET_TARGET=gpu)
  target_compile_options(rabbet_${kind} PRIVATE ${rabbet_gencode_${kind}})
  target_sources(rabbet PRIVATE $<TARGET_OBJECTS:rabbet_${kind}>)
endfunction()
