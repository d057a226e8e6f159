# The CPU instruction sets, from the slowest to the fastest. This table is the only list of them: the
# compiler's flags, the C++ enum, the test of the processor, the choice of a kernel, the values of
# RABBET_CPU_ISA and the paths that the tests take all follow from it.
#
#   EXTENDS    A set whose features this one has too. Sets need not form one chain.
#   FEATURES   Further x86 features, as both `-mFEATURE` and __builtin_cpu_supports spell them.
#   HWCAPS     Further Arm features, as Linux names them after `HWCAP_`.
#   FLAGS      Further options for the compiler.
#   SOURCES    The lists of the sources.cmake files that gain from those features, and so are
#              compiled for this set. It takes the kernels of other lists from the set it extends.
set(rabbet_cpu_lists CPU INT8 POPCOUNT)

function(rabbet_instruction_set name)
  cmake_parse_arguments(set "" "EXTENDS" "FEATURES;HWCAPS;FLAGS;SOURCES" ${ARGN})
  list(TRANSFORM set_FEATURES PREPEND -m OUTPUT_VARIABLE feature_flags)
  set(rabbet_flags_${name} ${rabbet_flags_${set_EXTENDS}} ${feature_flags} ${set_FLAGS} PARENT_SCOPE)
  set(rabbet_lists_${name} ${set_SOURCES} PARENT_SCOPE)
  set(rabbet_isas ${rabbet_isas} ${name} PARENT_SCOPE)

  list(TRANSFORM set_FEATURES REPLACE ".+" "__builtin_cpu_supports(\"\\0\")")
  list(TRANSFORM set_HWCAPS REPLACE ".+" "(getauxval(AT_HWCAP) & HWCAP_\\0) != 0")
  set(tests ${rabbet_tests_${set_EXTENDS}} ${set_FEATURES} ${set_HWCAPS})
  set(rabbet_tests_${name} ${tests} PARENT_SCOPE)
  list(PREPEND tests true)
  list(JOIN tests " && " test)
  set(rabbet_isa_rows "${rabbet_isa_rows} \\\n  ROW(${name}, (${test}), __VA_ARGS__)" PARENT_SCOPE)

  foreach(list IN LISTS rabbet_cpu_lists)
    set(owner ${rabbet_${list}_owner_${set_EXTENDS}})
    if(list IN_LIST set_SOURCES)
      set(owner ${name})
    endif()
    set(rabbet_${list}_owner_${name} ${owner} PARENT_SCOPE)
    set(rabbet_${list}_rows
      "${rabbet_${list}_rows} \\\n  ROW(${name}, ${owner}, __VA_ARGS__)" PARENT_SCOPE)
  endforeach()
endfunction()

rabbet_instruction_set(baseline SOURCES CPU INT8 POPCOUNT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  rabbet_instruction_set(avx2 EXTENDS baseline SOURCES CPU INT8 POPCOUNT FEATURES avx2 fma f16c)
  rabbet_instruction_set(avxvnni EXTENDS avx2 SOURCES INT8 FEATURES avxvnni)
  rabbet_instruction_set(avx512vnni EXTENDS avx2 SOURCES CPU INT8
    FEATURES avx512f avx512bw avx512dq avx512vl avx512vnni FLAGS -mprefer-vector-width=512)
  rabbet_instruction_set(avx512 EXTENDS avx512vnni SOURCES POPCOUNT FEATURES avx512vpopcntdq)
  rabbet_instruction_set(amx EXTENDS avx512 SOURCES INT8 FEATURES amx-tile amx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  rabbet_instruction_set(dotprod EXTENDS baseline SOURCES INT8
    HWCAPS ASIMDDP FLAGS -march=armv8.2-a+dotprod)
endif()

configure_file(${CMAKE_CURRENT_LIST_DIR}/instruction_sets.h.in generated/instruction_sets.h @ONLY)
