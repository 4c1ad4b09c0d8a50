# Finds what the Vulkan back end is built with, and sets vulkan_found. Nothing of Vulkan's is linked.
find_program(HEADRACE_GLSLANG NAMES glslang glslangValidator NAMES_PER_DIR DOC "The shader compiler")
cmake_path(GET HEADRACE_GLSLANG PARENT_PATH glslang_folder)

function(check_vulkan_headers usable folder)
  file(STRINGS ${folder}/vulkan/vulkan_core.h release REGEX "define VK_VERSION_1_3 ")
  if(NOT release)
    set(${usable} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_path(HEADRACE_VULKAN_INCLUDE_DIR vulkan/vulkan_core.h PATHS ${glslang_folder}/../include
  VALIDATOR check_vulkan_headers)

# Whether the compiler takes one of the back end's own shaders.
function(compiles_shader result shader)
  execute_process(
    COMMAND ${HEADRACE_GLSLANG} ${glslang_options} -o ${PROJECT_BINARY_DIR}/probe.spv
      ${PROJECT_SOURCE_DIR}/src/backends/vulkan/shaders/${shader}.comp
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  string(COMPARE EQUAL "${status}" 0 succeeded)
  set(${result} ${succeeded} PARENT_SCOPE)
endfunction()

set(glslang_options --quiet --target-env vulkan1.3)
set(vulkan_found OFF)
if(HEADRACE_GLSLANG AND HEADRACE_VULKAN_INCLUDE_DIR)
  compiles_shader(vulkan_found iota)
  compiles_shader(vulkan_has_matrices product_matrix)
  compiles_shader(vulkan_has_bfloat16 product_bfloat_matrix)
endif()
