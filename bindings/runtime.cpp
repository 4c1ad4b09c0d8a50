// Lets Python open devices and run graphs on them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "backends/registry.h"
#include "bindings.h"
#include "call.h"
#include "runtime/fitting.h"

namespace headrace {
namespace {

// A context variable that may hold a host's function, which raises to cancel a run. It lives as long as the process.
nb::handle cancel_check() {
  static const nb::handle variable = nb::module_::import_("contextvars").attr("ContextVar")("cancel_check").release();
  return variable;
}

// Lets Ctrl-C and a host's Cancel through during a long run on the CPU, without taking the GIL at every kernel.
std::function<void()> signal_poll() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kInterval{50};
  return [next = Clock::now() + kInterval, kInterval]() mutable {
    if (Clock::now() < next) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const nb::object check = cancel_check().attr("get")(nb::none());
    if (!check.is_none()) check();
    next = Clock::now() + kInterval;
  };
}

struct PythonExecutable {
  std::unique_ptr<Executable> executable;

  PythonExecutable(const std::shared_ptr<Device>& device, const Graph& graph,
                   std::optional<int64_t> arena_limit_bytes) {
    const nb::gil_scoped_release release;
    executable = std::make_unique<Executable>(device, graph, arena_limit_bytes);
  }
  PythonExecutable(const std::shared_ptr<Tenant>& tenant, const Graph& graph, const Addresses& inputs) {
    const nb::gil_scoped_release release;
    executable = fit_to_budget(tenant, graph, to_pointers(inputs));
  }
  ~PythonExecutable() {
    const nb::gil_scoped_release release;
    executable.reset();
  }
  PythonExecutable(const PythonExecutable&) = delete;
  PythonExecutable& operator=(const PythonExecutable&) = delete;
};

}  // namespace

std::function<void()> interrupt_poll() { return signal_poll(); }

void bind_runtime(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def("description", [](Device& self) { return self.backend().description(); })
      .def("has_fp8", [](Device& self) { return self.backend().capabilities().has_fp8; })
      .def("free_bytes", &Device::free_bytes, WithoutGil())
      .def("arena_bytes", &Device::arena_bytes, WithoutGil());
  module.def("open_device", open_device, WithoutGil());
  module.attr("cancel_check") = nb::borrow(cancel_check());

  module.def(
      "require_fit",
      [](const std::shared_ptr<Tenant>& tenant, const Graph& graph, const Addresses& inputs) {
        require_fit(tenant, graph, to_pointers(inputs));
      },
      WithoutGil());

  nb::class_<PythonExecutable>(module, "Executable")
      .def(nb::init<const std::shared_ptr<Device>&, const Graph&, std::optional<int64_t>>(), nb::arg(), nb::arg(),
           nb::arg("arena_limit_bytes") = nb::none())
      .def(nb::init<const std::shared_ptr<Tenant>&, const Graph&, const Addresses&>())
      .def("held_bytes", [](const PythonExecutable& self) { return self.executable->held_bytes(); })
      .def("streamed_bytes", [](const PythonExecutable& self) { return self.executable->streamed_bytes(); })
      .def("host_bytes", [](const PythonExecutable& self) { return self.executable->host_bytes(); })
      .def("stored_bytes", [](const PythonExecutable& self) { return self.executable->stored_bytes(); })
      .def(
          "is_outgrown", [](const PythonExecutable& self) { return self.executable->is_outgrown(); }, WithoutGil())
      .def("arena_bytes", [](const PythonExecutable& self) { return self.executable->arena_bytes(); })
      .def("split_ops", [](const PythonExecutable& self) { return self.executable->split_ops(); })
      .def("kernel_names", [](const PythonExecutable& self) { return self.executable->kernel_names(); })
      .def(
          "release", [](PythonExecutable& self) { self.executable->release(); }, WithoutGil())
      .def("replays", [](const PythonExecutable& self) { return self.executable->replays(); })
      .def(
          "run",
          [](PythonExecutable& self, const Addresses& inputs, const Addresses& outputs, std::vector<Scalar> numbers,
             uintptr_t stream) { self.executable->run(Call(inputs, outputs, std::move(numbers), stream).arguments()); },
          WithoutGil())
      .def(
          "profile",
          [](PythonExecutable& self, const Addresses& inputs, const Addresses& outputs, std::vector<Scalar> numbers,
             uintptr_t stream, int repeats) {
            const Call call(inputs, outputs, std::move(numbers), stream);
            return to_rows(self.executable->profile(call.arguments(), repeats));
          },
          WithoutGil());
}

}  // namespace headrace
