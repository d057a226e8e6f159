find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(rabbet_tests ${test_sources})
rabbet_internal(rabbet_tests)
rabbet_precompile(rabbet_tests gtest/gtest.h rabbet/tensor.h random)
target_link_libraries(rabbet_tests PRIVATE rabbet GTest::gtest_main)
target_compile_options(rabbet_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
if(RABBET_WITH_CUDA)
  # As a user's own functors would be, these are compiled by nvcc.
  set_source_files_properties(multi_tensor_test.cpp PROPERTIES
    LANGUAGE CUDA COMPILE_OPTIONS "${rabbet_gencode_portable}")
  target_link_libraries(rabbet_tests PRIVATE CUDA::cudart_static)
endif()
add_test(NAME rabbet_tests COMMAND rabbet_tests)
