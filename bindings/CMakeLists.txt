find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS module.cpp graph.cpp runtime.cpp snapshot.cpp)
target_sources(_core PRIVATE budget.cpp fragment.cpp give_back.cpp mirror.cpp model.cpp)
target_sources(_core PRIVATE signals.cpp speech.cpp spill.cpp training.cpp)
target_link_libraries(_core PRIVATE headrace headrace_speech headrace_spill)
# Keeps our static CUDA runtime apart from the one that PyTorch loads.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION headrace COMPONENT python)
