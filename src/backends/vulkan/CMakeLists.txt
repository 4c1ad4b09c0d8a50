file(GLOB shaders CONFIGURE_DEPENDS shaders/*.comp)
if(NOT vulkan_has_matrices)
  message(WARNING "${HEADRACE_GLSLANG} does not know GL_KHR_cooperative_matrix, so the Vulkan back end will not use a "
                  "GPU's matrix units. For those, put glslang 13 or later on PATH and configure a new build.")
  list(FILTER shaders EXCLUDE REGEX "_matrix\\.comp$")
elseif(NOT vulkan_has_bfloat16)
  list(FILTER shaders EXCLUDE REGEX "_bfloat_matrix\\.comp$")
endif()

foreach(shader IN LISTS shaders)
  cmake_path(GET shader STEM name)
  set(words ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc)
  add_custom_command(OUTPUT ${words}
    COMMAND ${HEADRACE_GLSLANG} ${glslang_options} -x --depfile ${words}.d -o ${words} ${shader}
    DEPENDS ${shader} DEPFILE ${words}.d COMMENT "Compiling the shader ${name}" VERBATIM)
  list(APPEND compiled_shaders ${words})
  string(APPEND arrays "constexpr uint32_t ${name}_words[] = {\n#include \"${name}.inc\"\n};\n")
  string(APPEND entries "  {\"${name}\", ${name}_words},\n")
endforeach()
file(CONFIGURE OUTPUT embedded_shaders.inc CONTENT "${arrays}constexpr EmbeddedShader kShaders[] = {\n${entries}};\n")

find_package(Threads REQUIRED)
file(GLOB_RECURSE vulkan_sources CONFIGURE_DEPENDS *.cpp)
add_library(headrace_vulkan STATIC ${vulkan_sources} ${compiled_shaders})
target_include_directories(headrace_vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(headrace_vulkan SYSTEM PRIVATE ${HEADRACE_VULKAN_INCLUDE_DIR})
target_link_libraries(headrace_vulkan PUBLIC headrace_core Threads::Threads ${CMAKE_DL_LIBS})
