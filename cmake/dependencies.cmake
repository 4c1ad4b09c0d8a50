# The system's copy of each library where it is new enough, and otherwise a pinned release, built here.
include(FetchContent)

function(provide_library name repository version tag)
  FetchContent_Declare(${name}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
    SYSTEM FIND_PACKAGE_ARGS ${version} CONFIG GLOBAL)
  set(BUILD_TESTING OFF)
  FetchContent_MakeAvailable(${name})
endfunction()

provide_library(fmt fmtlib/fmt 9 9.1.0)

# Only headers, with no CMake package. The subfolder keeps its own build out of ours.
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp)
if(NOT PROTOZERO_INCLUDE_DIR)
  FetchContent_Declare(protozero
    GIT_REPOSITORY https://github.com/mapbox/protozero.git GIT_TAG v1.7.1 GIT_SHALLOW ON GIT_SUBMODULES ""
    SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(protozero)
  set(PROTOZERO_INCLUDE_DIR ${protozero_SOURCE_DIR}/include)
endif()

if(HEADRACE_CPU)
  set(HWY_ENABLE_CONTRIB OFF CACHE BOOL "")
  set(HWY_ENABLE_EXAMPLES OFF CACHE BOOL "")
  set(HWY_ENABLE_INSTALL OFF CACHE BOOL "")
  set(HWY_ENABLE_TESTS OFF CACHE BOOL "")
  provide_library(hwy google/highway 1.0.3 1.0.3)
  if(NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()
endif()

# oneDNN's Python package installs under its environment's prefix, which is a temporary one while pip builds a wheel.
if(HEADRACE_CPU AND Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "from importlib.metadata import distribution; print(distribution('onednn-devel-cpu-gomp').locate_file('../../..'))"
    OUTPUT_VARIABLE onednn_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(onednn_prefix)
    file(REAL_PATH ${onednn_prefix} onednn_prefix)
    list(APPEND CMAKE_PREFIX_PATH ${onednn_prefix})
    if(NOT SKBUILD)  # In a wheel, python/headrace/onednn.py finds it.
      set(CMAKE_INSTALL_RPATH ${onednn_prefix}/lib)
    endif()
  endif()
endif()

if(HEADRACE_TESTS)
  set(INSTALL_GTEST OFF CACHE BOOL "")
  provide_library(GTest google/googletest 1.12 release-1.12.1)
endif()
