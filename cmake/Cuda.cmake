# Decides whether the GPU kernels are built (RABBET_WITH_CUDA), and for which GPUs.
set(RABBET_WITH_CUDA OFF)
set(oldest_nvcc 12.8)

if(RABBET_CUDA)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    # The flags below choose the GPUs for each kind of code, so CMake must not add its own.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    set(CMAKE_CUDA_RUNTIME_LIBRARY None)
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL oldest_nvcc)
      find_package(CUDAToolkit REQUIRED)
      set(RABBET_WITH_CUDA ON)
    endif()
  endif()
  if(NOT RABBET_WITH_CUDA AND RABBET_CUDA STREQUAL "AUTO")
    message(WARNING "No nvcc ${oldest_nvcc} or later was found: building rabbet for the CPU alone.")
  elseif(NOT RABBET_WITH_CUDA)
    message(FATAL_ERROR "RABBET_CUDA is ${RABBET_CUDA}, but no nvcc ${oldest_nvcc} or later was found.")
  endif()
endif()

# There are four kinds of GPU code. Compiling a file to PTX takes longer than assembling that, so
# each kind is compiled for as few architectures as its instructions allow:
#   portable      uses only what sm_80 has.
#   overlapping   also runs on every GPU, but on sm_90 may start while the kernel before it ends.
#   float8        also runs on every GPU, but from sm_89 on uses the float8 instructions.
#   hopper        runs on sm_90 alone.
if(NOT RABBET_WITH_CUDA)
  return()
elseif(RABBET_GPUS STREQUAL "all")
  # Machine code also runs on the later GPUs of its generation, such as sm_80's on sm_86.
  set(gpus 80 89 90 100 120)
elseif(RABBET_GPUS MATCHES "^[0-9]+(,[0-9]+)*$")
  string(REPLACE "," ";" gpus ${RABBET_GPUS})
  list(REMOVE_DUPLICATES gpus)
else()
  message(FATAL_ERROR
    "RABBET_GPUS is '${RABBET_GPUS}'; expected all, or compute capabilities such as 86,90.")
endif()

# Sets rabbet_gencode_KIND to nvcc's flags. The architectures follow, from the newest down to 80,
# and each GPU gets machine code from the newest that it can run.
function(rabbet_gencode kind)
  set(left ${gpus})
  if(RABBET_GPUS STREQUAL "all" AND NOT 89 IN_LIST ARGN)
    list(REMOVE_ITEM left 89)
  endif()
  foreach(architecture IN LISTS ARGN)
    set(codes)
    foreach(gpu IN LISTS left)
      # A source cannot ask which GPU its PTX will be assembled for. So compute_89 stands for those
      # whose mma.sync has float8 in hardware, which sm_120's has again.
      if(kind STREQUAL "float8" AND architecture EQUAL 90 AND gpu GREATER_EQUAL 120)
        continue()
      endif()
      if(gpu GREATER_EQUAL architecture OR architecture EQUAL 80)
        list(APPEND codes sm_${gpu})
        list(REMOVE_ITEM left ${gpu})
      endif()
    endforeach()
    # For a GPU that is newer than all of these, the driver compiles the PTX.
    if(RABBET_GPUS STREQUAL "all" AND architecture EQUAL ARGV1)
      list(APPEND codes compute_${architecture})
    endif()
    if(codes)
      list(JOIN codes "," codes)
      list(APPEND flags "--generate-code=arch=compute_${architecture},code=[${codes}]")
    endif()
  endforeach()
  set(rabbet_gencode_${kind} ${flags} PARENT_SCOPE)
endfunction()

rabbet_gencode(portable 80)
rabbet_gencode(overlapping 90 80)
rabbet_gencode(float8 90 89 80)
if(90 IN_LIST gpus)
  set(RABBET_WITH_HOPPER ON)
  set(rabbet_gencode_hopper "--generate-code=arch=compute_90a,code=[sm_90a]")
endif()
