find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS *.cpp)
add_library(headrace_cpu STATIC ${cpu_sources})
target_link_libraries(headrace_cpu PUBLIC headrace_core hwy::hwy OpenMP::OpenMP_CXX)
# Each target compiles simd/ once more. These are the ones that would add nothing for float32.
target_compile_definitions(headrace_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSE4|HWY_AVX3_DL)")
