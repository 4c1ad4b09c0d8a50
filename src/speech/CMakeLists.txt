set(JSON_Install OFF CACHE BOOL "")
provide_library(nlohmann_json nlohmann/json 3.11 v3.11.3)

# Static where possible, so that the extension loads on a machine that has never heard of it.
find_path(UTF8PROC_INCLUDE_DIR utf8proc.h)
find_library(UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc)
if(UTF8PROC_INCLUDE_DIR AND UTF8PROC_LIBRARY)
  add_library(utf8proc INTERFACE)
  target_include_directories(utf8proc SYSTEM INTERFACE ${UTF8PROC_INCLUDE_DIR})
  target_link_libraries(utf8proc INTERFACE ${UTF8PROC_LIBRARY})
else()
  set(UTF8PROC_INSTALL OFF CACHE BOOL "")
  FetchContent_Declare(utf8proc GIT_REPOSITORY https://github.com/JuliaStrings/utf8proc.git GIT_TAG v2.9.0 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(utf8proc)
endif()

# Only the header: the library is loaded when the first file is written.
find_path(SNDFILE_INCLUDE_DIR sndfile.h)
if(NOT SNDFILE_INCLUDE_DIR)
  FetchContent_Declare(sndfile GIT_REPOSITORY https://github.com/libsndfile/libsndfile.git GIT_TAG 1.2.2 GIT_SHALLOW ON
    SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(sndfile)
  set(SNDFILE_INCLUDE_DIR ${sndfile_SOURCE_DIR}/include)
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE speech_sources CONFIGURE_DEPENDS *.cpp)
add_library(headrace_speech STATIC ${speech_sources})
target_include_directories(headrace_speech SYSTEM PRIVATE ${SNDFILE_INCLUDE_DIR})
target_link_libraries(headrace_speech
  PUBLIC headrace
  PRIVATE nlohmann_json::nlohmann_json utf8proc Threads::Threads)
