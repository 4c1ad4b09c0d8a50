# The public C++ API as one shared library, for find_package(headrace) and the target headrace::headrace.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The same sources as in headrace_speech would compile twice, so its archive goes in whole.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
add_library(headrace_shared SHARED ${PROJECT_BINARY_DIR}/empty.cpp)
set_target_properties(headrace_shared PROPERTIES OUTPUT_NAME headrace EXPORT_NAME headrace
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_libraries(headrace_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,headrace_speech>)
target_link_options(headrace_shared PRIVATE
  LINKER:--no-undefined LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_compile_features(headrace_shared PUBLIC cxx_std_20)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/headrace)
write_basic_package_version_file(headrace-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS headrace_shared EXPORT headrace COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT headrace FILE headrace-config.cmake NAMESPACE headrace:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/headrace-config-version.cmake DESTINATION ${package_folder} COMPONENT cpp)
# In the source tree, dtype.h and error.h only forward to the engine's own.
install(DIRECTORY include/headrace TYPE INCLUDE COMPONENT cpp REGEX "/(dtype|error)\\.h$" EXCLUDE)
install(FILES src/core/dtype.h src/core/error.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/headrace COMPONENT cpp)

# Built here as well, so that the compiler and the linters see it.
if(HEADRACE_TESTS)
  add_executable(speak examples/speak/speak.cpp)
  target_include_directories(speak PRIVATE include src)
  target_link_libraries(speak PRIVATE headrace_shared)
endif()
