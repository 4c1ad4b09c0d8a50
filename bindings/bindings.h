// The parts of the extension headrace._core. python/headrace/_core.pyi describes them.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>

#include "core/layout.h"

namespace headrace {

namespace nb = nanobind;

// A thread that runs a plan holds the device's lock and may ask for the GIL, so whatever takes that lock lets go of the
// GIL first.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// No kernel gains from such a tensor's alignment, so neither a plan nor a digest depends on it. A time step is a view
// of the scheduler's table, and is aligned differently at each step.
constexpr bool is_shorter_than_a_vector(int64_t bytes) { return bytes < kVectorBytes; }

// A poll for one run, which lets Ctrl-C through.
std::function<void()> interrupt_poll();

void bind_budget(nb::module_& module);
void bind_fragments(nb::module_& module);  // After bind_graph.
void bind_graph(nb::module_& module);
void bind_mirror(nb::module_& module);
void bind_model(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_signal_layers(nb::module_& module);  // After bind_graph.
void bind_snapshot(nb::module_& module);
void bind_speech(nb::module_& module);
void bind_give_back(nb::module_& module);
void bind_spill(nb::module_& module);
void bind_training(nb::module_& module);
void bind_weak_storages(nb::module_& module);

}  // namespace headrace
