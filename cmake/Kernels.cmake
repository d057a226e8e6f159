# How rabbet's own sources are compiled: once for each CPU instruction set, or for a set of GPUs.

if(RABBET_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  # Checking each access in a call, and not inline, finds the same faults and compiles faster.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
  add_link_options(-fsanitize=address,undefined)
endif()

# Each sources.cmake under src/ calls this, to list the files beside it by how they are compiled:
# once (HOST), for the instruction sets that InstructionSets.cmake gives that list, as one of the four
# kinds of GPU code that Cuda.cmake describes, or into the Python module.
function(rabbet_sources)
  set(kinds HOST ${rabbet_cpu_lists} PORTABLE OVERLAPPING FLOAT8 HOPPER PYTHON)
  cmake_parse_arguments(listed "" "" "${kinds}" ${ARGN})
  foreach(kind IN LISTS kinds)
    list(TRANSFORM listed_${kind} PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
    set(rabbet_${kind}_sources ${rabbet_${kind}_sources} ${listed_${kind}} PARENT_SCOPE)
  endforeach()
endfunction()

# Gives a target the include paths, definitions and flags that the code under src/ needs.
function(rabbet_internal target)
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated)
  target_compile_definitions(${target} PRIVATE
    RABBET_VERSION="${PROJECT_VERSION}"
    $<$<BOOL:${RABBET_WITH_CUDA}>:RABBET_WITH_CUDA>
    $<$<BOOL:${RABBET_WITH_HOPPER}>:RABBET_WITH_HOPPER>)
  # The compiler may not fuse a multiply and an add by itself, so every path rounds alike. The other
  # two -f flags change no result, and let loops with square roots and conditions vectorise.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>"
    $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${RABBET_WERROR}>>:-Werror>
    # CMake 3.25 does not know CUDA_STANDARD 20.
    $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>
    $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${RABBET_WERROR}>>:--Werror=all-warnings>)
  # CUDA 12 marks unnamed namespaces as hidden, and g++ then warns of each lambda that holds a functor
  # from one.
  if(RABBET_WITH_CUDA AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wno-attributes>)
  endif()
endfunction()

# Parses the headers, given after the target, once for all of its C++ files. That is a third of the
# time of a small file. A compiler cache could not store the results, so a build with one goes without.
function(rabbet_precompile target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    foreach(header IN LISTS ARGN)
      target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
    endforeach()
  endif()
endfunction()

function(rabbet_cpu_kernels isa)
  add_library(rabbet_${isa} OBJECT)
  foreach(list IN LISTS rabbet_lists_${isa})
    target_sources(rabbet_${isa} PRIVATE ${rabbet_${list}_sources})
  endforeach()
  rabbet_internal(rabbet_${isa})
  target_compile_definitions(rabbet_${isa} PRIVATE RABBET_TARGET=${isa})
  if("CPU" IN_LIST rabbet_lists_${isa})
    rabbet_precompile(rabbet_${isa} rabbet/tensor.h cpu/simd.h)
  endif()
  # These are optimised in every build type. The linker keeps one copy of a function that was not
  # inlined, and that copy might use instructions that the processor lacks.
  target_compile_options(rabbet_${isa} PRIVATE
    $<IF:$<BOOL:${RABBET_SANITIZE}>,-O1,-O3> ${rabbet_flags_${isa}})
  target_sources(rabbet PRIVATE $<TARGET_OBJECTS:rabbet_${isa}>)
endfunction()

function(rabbet_gpu_kernels kind)
  add_library(rabbet_${kind} OBJECT ${ARGN})
  rabbet_internal(rabbet_${kind})
  target_compile_definitions(rabbet_${kind} PRIVATE RABBET_TARGET=gpu)
  target_compile_options(rabbet_${kind} PRIVATE ${rabbet_gencode_${kind}})
  # Some kernels ask for 2,048 threads on each SM. For the GPUs that hold fewer, ptxas rightly
  # ignores that, but it warns for each kernel, and has no option to silence one warning alone.
  if(rabbet_gencode_${kind} MATCHES "sm_(8[1-9]|1[12][0-9])")
    target_compile_options(rabbet_${kind} PRIVATE -Xptxas=--disable-warnings)
  endif()
  target_sources(rabbet PRIVATE $<TARGET_OBJECTS:rabbet_${kind}>)
endfunction()
