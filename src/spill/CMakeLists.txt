# Needs no CUDA toolkit: the driver is found at run time.
file(GLOB spill_sources CONFIGURE_DEPENDS *.cpp)
add_library(headrace_spill STATIC ${spill_sources})
target_link_libraries(headrace_spill PUBLIC headrace_core)
