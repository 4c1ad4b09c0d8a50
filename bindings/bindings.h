// The parts of the extension headrace._core. python/headrace/_core.pyi describes them.
#pragma once

#include <nanobind/nanobind.h>

namespace headrace {

namespace nb = nanobind;

void bind_graph(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_snapshot(nb::module_& module);

}  // namespace headrace
