find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS *.cpp)
add_library(headrace_cpu STATIC ${cpu_sources})
target_compile_options(headrace_cpu PRIVATE ${OpenMP_CXX_FLAGS})
# OpenMP is linked by name, not by path: the process uses whichever copy it loads first, which is usually PyTorch's.
target_link_libraries(headrace_cpu PUBLIC headrace_core hwy::hwy ${OpenMP_CXX_LIB_NAMES})
# Each target compiles simd/ once more. These are the ones that would add nothing for float32.
target_compile_definitions(headrace_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSE4|HWY_AVX3_DL)")

# oneDNN gives native bfloat16 products. It must be release 3 or later, and built on GNU OpenMP to share our threads.
function(check_onednn usable folder)
  file(STRINGS ${folder}/oneapi/dnnl/dnnl_version.h release REGEX "define DNNL_VERSION_MAJOR +[3-9]")
  file(STRINGS ${folder}/oneapi/dnnl/dnnl_config.h threading REGEX "define DNNL_CPU_THREADING_RUNTIME DNNL_RUNTIME_OMP")
  if(NOT release OR NOT threading)
    set(${usable} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.hpp VALIDATOR check_onednn)
find_library(ONEDNN_LIBRARY dnnl HINTS ${ONEDNN_INCLUDE_DIR}/../lib)
if(ONEDNN_INCLUDE_DIR AND ONEDNN_LIBRARY)
  target_include_directories(headrace_cpu SYSTEM PRIVATE ${ONEDNN_INCLUDE_DIR})
  target_link_libraries(headrace_cpu PUBLIC ${ONEDNN_LIBRARY})
  target_compile_definitions(headrace_cpu PRIVATE HEADRACE_WITH_ONEDNN)
else()
  message(STATUS "oneDNN 3 is not under CMAKE_PREFIX_PATH, so bfloat16 products will be widened to float32. "
                 "To have it, install the Python package onednn-devel-cpu-gomp and name its prefix.")
endif()
