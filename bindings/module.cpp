#include "bindings.h"
#include "core/error.h"

namespace headrace {
namespace {

template <class T>
nb::object bind_error(nb::module_& module, const char* name, nb::handle bases) {
  return nb::exception<T>(module, name, bases);
}

// Each is also the built-in error that PyTorch raises in its place, so existing handlers keep working.
void bind_errors(nb::module_& module) {
  const nb::object error = bind_error<Error>(module, "Error", PyExc_RuntimeError);
  bind_error<ShapeError>(module, "ShapeError", error);
  bind_error<DeviceError>(module, "DeviceError", error);
  bind_error<OutOfMemoryError>(module, "OutOfMemoryError", error);
  bind_error<IndexError>(module, "OutOfRangeError", nb::make_tuple(error, nb::handle(PyExc_IndexError)));
}

}  // namespace
}  // namespace headrace

NB_MODULE(_core, module) {  // NOLINT: the macro's own code
  // Models, and so their plans, may well outlive the interpreter's last collection.
  nanobind::set_leak_warnings(false);
  headrace::bind_errors(module);
  headrace::bind_graph(module);
  headrace::bind_signal_layers(module);
  headrace::bind_fragments(module);
  headrace::bind_budget(module);
  headrace::bind_model(module);
  headrace::bind_runtime(module);
  headrace::bind_mirror(module);
  headrace::bind_training(module);
  headrace::bind_snapshot(module);
  headrace::bind_weak_storages(module);
  headrace::bind_speech(module);
  headrace::bind_spill(module);
  headrace::bind_give_back(module);
}
