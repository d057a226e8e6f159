# The CPU instruction sets, from the slowest to the fastest. This table is the only list of them: the
# compiler's flags, the C++ enum, the test of the processor, the choice of a kernel, the values of
# RABBET_CPU_ISA and the paths that the tests take all follow from it.
#
#   EXTENDS    A set whose features this one has too. Sets need not form one chain.
#   FEATURES   The further features, as both `-mFEATURE` and __builtin_cpu_supports spell them.
#   FLAGS      Further options for the compiler.
#   SOURCES    Which list of the sources.cmake files is compiled for it. A set whose list is not CPU
#              has only a few kernels of its own, and takes the rest from the set that it extends.
function(rabbet_instruction_set name)
  cmake_parse_arguments(set "" "EXTENDS;SOURCES" "FEATURES;FLAGS" ${ARGN})
  set(features ${rabbet_features_${set_EXTENDS}} ${set_FEATURES})
  list(TRANSFORM set_FEATURES PREPEND -m)
  set(rabbet_features_${name} ${features} PARENT_SCOPE)
  set(rabbet_flags_${name} ${rabbet_flags_${set_EXTENDS}} ${set_FEATURES} ${set_FLAGS} PARENT_SCOPE)
  set(rabbet_source_list_${name} ${set_SOURCES} PARENT_SCOPE)
  set(rabbet_isas ${rabbet_isas} ${name} PARENT_SCOPE)

  set(kernels ${set_EXTENDS})
  if(set_SOURCES STREQUAL "CPU")
    set(kernels ${name})
  endif()
  if(NOT set_EXTENDS)
    set(set_EXTENDS ${name})
  endif()
  list(TRANSFORM features REPLACE ".+" "__builtin_cpu_supports(\"\\0\")")
  list(PREPEND features true)
  list(JOIN features " && " test)
  string(APPEND rabbet_isa_rows
    " \\\n  ROW(${name}, ${set_EXTENDS}, ${kernels}, (${test}), __VA_ARGS__)")
  set(rabbet_isa_rows "${rabbet_isa_rows}" PARENT_SCOPE)
endfunction()

rabbet_instruction_set(baseline SOURCES CPU)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  rabbet_instruction_set(avx2 EXTENDS baseline SOURCES CPU FEATURES avx2 fma f16c)
  rabbet_instruction_set(avx512 EXTENDS avx2 SOURCES CPU
    FEATURES avx512f avx512bw avx512dq avx512vl avx512vnni avx512vpopcntdq
    FLAGS -mprefer-vector-width=512)
  rabbet_instruction_set(amx EXTENDS avx512 SOURCES AMX FEATURES amx-tile amx-int8)
endif()

configure_file(${CMAKE_CURRENT_LIST_DIR}/instruction_sets.h.in generated/instruction_sets.h @ONLY)
