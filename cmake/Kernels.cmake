# How rabbet's own sources are compiled: once for each CPU instruction set, or for a set of GPUs.

# Keep in step with best_isa() in src/cpu/isa.cpp.
set(rabbet_isas baseline)
set(rabbet_flags_avx2 -mavx2 -mfma -mf16c)
set(rabbet_flags_avx512 ${rabbet_flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
  -mavx512vnni -mavx512vpopcntdq -mprefer-vector-width=512)
set(rabbet_flags_amx ${rabbet_flags_avx512} -mamx-tile -mamx-int8)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND rabbet_isas avx2 avx512)
endif()

# sm_80 code also runs on the other 8.x GPUs, and the driver compiles the PTX for those after sm_90.
set(rabbet_gencode_portable "--generate-code=arch=compute_80,code=[sm_80,sm_90,compute_80]")
# The same GPUs, at twice the compile time, for kernels that start early on sm_90 or use
# blocks_per_sm.
set(rabbet_gencode_overlapping "--generate-code=arch=compute_80,code=[sm_80,compute_80]"
  "--generate-code=arch=compute_90,code=sm_90")
set(rabbet_gencode_hopper "--generate-code=arch=compute_90a,code=sm_90a")

if(RABBET_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# What each sources.cmake under src/ calls, to list the files beside it by how they are compiled:
# once (HOST), for each instruction set (CPU), for AMX, for one of the sets of GPUs above, or into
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
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE
    RABBET_VERSION="${PROJECT_VERSION}"
    $<$<BOOL:${RABBET_WITH_CUDA}>:RABBET_WITH_CUDA>
    $<$<IN_LIST:avx2,${rabbet_isas}>:RABBET_WITH_X86>)
  # No contraction: where a multiply-add is fused, the source says so. The other two flags change no
  # result, and let loops with square roots and selects vectorise.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>"
    $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${RABBET_WERROR}>>:-Werror>
    # CMake 3.25 does not know CUDA_STANDARD 20.
    $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>
    $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${RABBET_WERROR}>>:--Werror=all-warnings>)
endfunction()

function(rabbet_cpu_kernels isas)
  foreach(isa IN LISTS isas)
    add_library(rabbet_${isa} OBJECT ${ARGN})
    rabbet_internal(rabbet_${isa})
    target_compile_definitions(rabbet_${isa} PRIVATE RABBET_TARGET=${isa})
    # Optimised in every build type: what is not inlined could be shared between instruction sets.
    target_compile_options(rabbet_${isa} PRIVATE
      $<IF:$<BOOL:${RABBET_SANITIZE}>,-O1,-O3> ${rabbet_flags_${isa}})
    target_sources(rabbet PRIVATE $<TARGET_OBJECTS:rabbet_${isa}>)
  endforeach()
endfunction()

function(rabbet_gpu_kernels kind)
  add_library(rabbet_${kind} OBJECT ${ARGN})
  rabbet_internal(rabbet_${kind})
  target_compile_definitions(rabbet_${kind} PRIVATE RABBET_TARGET=gpu)
  target_compile_options(rabbet_${kind} PRIVATE ${rabbet_gencode_${kind}})
  target_sources(rabbet PRIVATE $<TARGET_OBJECTS:rabbet_${kind}>)
endfunction()
