# Decides whether the GPU kernels are built (RABBET_WITH_CUDA), and for which GPUs.
set(RABBET_WITH_CUDA OFF)
set(oldest_nvcc 13.0)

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

# There are three kinds of GPU code:
#   portable      uses only what sm_80 has. It is compiled to PTX once, and assembled for each GPU.
#   overlapping   also runs on every GPU, but on sm_90 may start while the kernel before it ends. It
#                 is compiled to PTX twice: for sm_90, and for the others.
#   hopper        runs on sm_90 alone.
if(NOT RABBET_WITH_CUDA)
  return()
elseif(RABBET_GPUS STREQUAL "all")
  # sm_80 code also runs on the other 8.x GPUs, and the driver compiles the PTX for those after sm_90.
  set(targets sm_80 sm_90 compute_80)
elseif(RABBET_GPUS MATCHES "^[0-9]+(,[0-9]+)*$")
  string(REPLACE "," ";" targets ${RABBET_GPUS})
  list(REMOVE_DUPLICATES targets)
  list(TRANSFORM targets PREPEND sm_)
else()
  message(FATAL_ERROR
    "RABBET_GPUS is '${RABBET_GPUS}'; expected all, or compute capabilities such as 86,90.")
endif()

# Adds to `variable` the nvcc flag that compiles for `architecture` and assembles for the GPUs that
# follow. With no GPUs it adds nothing.
function(rabbet_gencode variable architecture)
  if(ARGN)
    list(JOIN ARGN "," codes)
    set(${variable} ${${variable}} "--generate-code=arch=${architecture},code=[${codes}]" PARENT_SCOPE)
  endif()
endfunction()

rabbet_gencode(rabbet_gencode_portable compute_80 ${targets})
if(sm_90 IN_LIST targets)
  set(RABBET_WITH_HOPPER ON)
  list(REMOVE_ITEM targets sm_90)
  rabbet_gencode(rabbet_gencode_overlapping compute_90 sm_90)
  rabbet_gencode(rabbet_gencode_hopper compute_90a sm_90a)
endif()
rabbet_gencode(rabbet_gencode_overlapping compute_80 ${targets})
