file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(headrace_test_support STATIC ${support_sources})
target_include_directories(headrace_test_support PUBLIC .)
target_link_libraries(headrace_test_support PUBLIC headrace GTest::gmock GTest::gtest)

# One program, and one ctest entry, for all the tests in a folder.
function(add_test_program name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(${name} ${sources} openmp_for_tsan.cpp)
  # The loops that take time are in the support library, and test bodies compile three times faster like this.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE headrace_test_support GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_test_program(headrace_engine_tests engine)
add_test_program(headrace_op_tests ops)
if(TARGET headrace_vulkan)
  add_test_program(headrace_vulkan_tests vulkan)
  target_include_directories(headrace_vulkan_tests SYSTEM PRIVATE ${HEADRACE_VULKAN_INCLUDE_DIR})
endif()

add_executable(headrace_spill_tests spill/allocator_test.cpp spill/fake_driver.cpp spill/fake_hip.cpp
  spill/hip_driver_test.cpp)
# The HIP driver finds the fake's functions in the program itself. Triton, which PyTorch brings, has HIP's headers.
set_target_properties(headrace_spill_tests PROPERTIES ENABLE_EXPORTS ON)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('platlib'), end='')"
  OUTPUT_VARIABLE python_packages ERROR_QUIET)
target_include_directories(headrace_spill_tests SYSTEM PRIVATE ${python_packages}/triton/backends/amd/include)
target_compile_definitions(headrace_spill_tests PRIVATE __HIP_PLATFORM_AMD__)
target_compile_options(headrace_spill_tests PRIVATE -O0)
target_link_libraries(headrace_spill_tests PRIVATE headrace_spill GTest::gmock GTest::gtest_main)
add_test(NAME headrace_spill_tests COMMAND headrace_spill_tests)

file(GLOB speech_test_sources CONFIGURE_DEPENDS speech/*.cpp)
add_executable(headrace_speech_tests ${speech_test_sources})
target_compile_options(headrace_speech_tests PRIVATE -O0)
target_link_libraries(headrace_speech_tests PRIVATE headrace_speech GTest::gmock GTest::gtest_main)
add_test(NAME headrace_speech_tests COMMAND headrace_speech_tests)
