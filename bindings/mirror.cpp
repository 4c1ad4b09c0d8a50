// Lets Python list the Vulkan devices, and run on one with tensors that are in host memory.
#include "runtime/mirror.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backends/device_list.h"
#include "call.h"

namespace headrace {
namespace {

Addresses to_addresses(const std::vector<const void*>& pointers) {
  Addresses addresses;
  addresses.reserve(pointers.size());
  for (const void* pointer : pointers) addresses.push_back(reinterpret_cast<uintptr_t>(pointer));
  return addresses;
}

void watch(Mirror& mirror, const Addresses& starts, const std::vector<size_t>& sizes) {
  std::vector<std::span<const std::byte>> weights;
  for (void* start : to_pointers(starts))
    weights.emplace_back(static_cast<std::byte*>(start), sizes.at(weights.size()));
  mirror.watch(weights);
}

std::vector<int64_t> output_bytes(const Graph& graph) {
  std::vector<int64_t> sizes;
  for (const Output& output : graph.outputs()) sizes.push_back(graph.type(output.value).bytes());
  return sizes;
}

}  // namespace

void bind_mirror(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("name", &DeviceInfo::name)
      .def_ro("hardware", &DeviceInfo::hardware)
      .def_ro("driver", &DeviceInfo::driver)
      .def_ro("kind", &DeviceInfo::kind)
      .def_ro("path", &DeviceInfo::path)
      .def_ro("pci_address", &DeviceInfo::pci_address)
      .def_ro("obstacle", &DeviceInfo::obstacle)
      .def_ro("vendor", &DeviceInfo::vendor)
      .def_ro("memory_bytes", &DeviceInfo::memory_bytes);
  module.def("list_vulkan_devices", list_vulkan_devices, WithoutGil());

  nb::class_<Mirror>(module, "Mirror")
      .def(nb::init<std::shared_ptr<Tenant>>())
      .def("watch", watch, WithoutGil())
      .def("mark_changed", [](Mirror& self, uintptr_t weight) { self.mark_changed(to_pointers({weight})[0]); })
      .def(
          "forget", [](Mirror& self, uintptr_t weight) { self.forget(to_pointers({weight})[0]); }, WithoutGil())
      .def("drop_copies", &Mirror::drop_copies, WithoutGil())
      .def("missing_bytes", [](Mirror& self, const Graph& graph,
                               const Addresses& inputs) { return self.missing_bytes(graph, to_pointers(inputs)); })
      .def("loose_inputs", [](Mirror& self, const Graph& graph,
                              const Addresses& inputs) { return self.loose_inputs(graph, to_pointers(inputs)); })
      .def_static("for_device", &Mirror::for_device)
      .def_static("output_bytes", output_bytes)
      .def(
          "bring",
          [](Mirror& self, const Graph& graph, const Addresses& inputs) {
            const Mirror::Arguments arguments = self.bring(graph, to_pointers(inputs));
            return std::pair(to_addresses(arguments.inputs), to_addresses(arguments.outputs));
          },
          WithoutGil())
      .def("renew_changed", &Mirror::renew_changed, WithoutGil())
      .def(
          "fetch", [](Mirror& self, const Addresses& outputs) { self.fetch(to_pointers(outputs)); }, WithoutGil());
}

}  // namespace headrace
