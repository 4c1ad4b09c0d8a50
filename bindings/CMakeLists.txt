find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3.1 CONFIG REQUIRED)

# What depends on Python's version is in the package nanobind-backend, so this one file serves Python 3.10 and later.
file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE headrace headrace_speech headrace_spill)
# Keeps our static CUDA runtime apart from the one that PyTorch loads.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION headrace COMPONENT python)
