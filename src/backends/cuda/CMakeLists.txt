file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS *.cpp *.cu)
set(hopper_sources ${portable_sources})
list(FILTER hopper_sources INCLUDE REGEX "_sm90\\.cu$")
set(fp8_sources ${portable_sources})
list(FILTER fp8_sources INCLUDE REGEX "_sm89\\.cu$")
list(FILTER portable_sources EXCLUDE REGEX "_sm(89|90)\\.cu$")

# FindCUDAToolkit rejects NVIDIA's Python packages, which have no libcudart.so, so look beside the compiler.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_directory)
find_library(HEADRACE_CUDART cudart_static REQUIRED
  HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} ${nvcc_directory}/../lib64 ${nvcc_directory}/../lib)
find_package(Threads REQUIRED)

# The runtime is static and loads the driver on first use, so the library also loads where there is no GPU.
add_library(headrace_cuda_runtime INTERFACE)
target_include_directories(headrace_cuda_runtime SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(headrace_cuda_runtime INTERFACE ${HEADRACE_CUDART} Threads::Threads ${CMAKE_DL_LIBS} rt)
target_compile_options(headrace_cuda_runtime INTERFACE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-fvisibility=hidden;-Xptxas=--warn-on-spills>")

# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

add_library(headrace_cuda STATIC ${portable_sources})
target_link_libraries(headrace_cuda PUBLIC headrace_core headrace_cuda_runtime)

if(hopper_sources)
  add_library(headrace_cuda_hopper OBJECT ${hopper_sources})
  set_target_properties(headrace_cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(headrace_cuda_hopper PRIVATE headrace_core headrace_cuda_runtime)
  target_sources(headrace_cuda PRIVATE $<TARGET_OBJECTS:headrace_cuda_hopper>)
endif()

# fp8 came with sm_89, so these are built for it, as code and as PTX, and for whichever later GPUs are listed.
set(fp8_architectures ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER fp8_architectures INCLUDE REGEX "^(9[0-9]|1[0-9][0-9])")
list(APPEND fp8_architectures 89)
add_library(headrace_cuda_fp8 OBJECT ${fp8_sources})
set_target_properties(headrace_cuda_fp8 PROPERTIES CUDA_ARCHITECTURES "${fp8_architectures}")
target_link_libraries(headrace_cuda_fp8 PRIVATE headrace_core headrace_cuda_runtime)
target_sources(headrace_cuda PRIVATE $<TARGET_OBJECTS:headrace_cuda_fp8>)
