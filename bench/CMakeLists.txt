file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(headrace_kernel_bench ${sources})
target_link_libraries(headrace_kernel_bench PRIVATE headrace_test_support)
