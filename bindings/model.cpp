// Lets Python run ONNX files. Tensors cross as a dtype's name, a shape and bytes; python/headrace/model.py adds NumPy.
#include "headrace/model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace headrace {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// The name, the dtype's name, the shape and the bytes.
using GivenArray = std::tuple<nb::bytes, std::string, Shape, Bytes>;

// Freeing a plan takes the device's lock, which a running thread may hold while it asks for the GIL.
struct PythonModel {
  std::optional<Model> model;

  PythonModel(const std::filesystem::path& file, const ModelOptions& options) {
    const nb::gil_scoped_release release;
    model.emplace(file, options);
  }
  ~PythonModel() {
    const nb::gil_scoped_release release;
    model.reset();
  }
  PythonModel(const PythonModel&) = delete;
  PythonModel& operator=(const PythonModel&) = delete;
};

// Texts from a file need not be UTF-8.
nb::bytes raw(std::string_view text) { return nb::bytes(text.data(), text.size()); }

DType dtype_named(const std::string& name) {
  for (auto code = static_cast<uint8_t>(DType::kFloat32); code <= static_cast<uint8_t>(DType::kInt8); ++code) {
    if (name_of(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  throw ShapeError("A model cannot take an array of " + name + ". Convert it to the dtype in Model.inputs.");
}

Model::Arrays to_arrays(const std::vector<GivenArray>& given) {
  Model::Arrays arrays;
  for (const auto& [name, dtype, shape, bytes] : given) {
    const auto* first = reinterpret_cast<const std::byte*>(bytes.data());
    arrays[std::string(name.c_str(), name.size())] = {dtype_named(dtype), shape, {first, first + bytes.size()}};
  }
  return arrays;
}

nb::list describe(const std::vector<TensorInfo>& infos) {
  nb::list rows;
  for (const TensorInfo& info : infos)
    rows.append(nb::make_tuple(raw(info.name), std::string(name_of(info.dtype)), info.shape));
  return rows;
}

nb::list run(PythonModel& self, const std::vector<GivenArray>& given, std::optional<uint64_t> seed) {
  const Model::Arrays inputs = to_arrays(given);
  Model::Arrays outputs;
  {
    const nb::gil_scoped_release release;
    outputs = self.model->run(inputs, {.seed = seed, .poll = interrupt_poll()});
  }
  nb::list rows;
  for (auto& [name, array] : outputs) {
    using Owned = std::vector<std::byte>;
    auto* bytes = new Owned(std::move(array.bytes));
    const nb::capsule owner(bytes, [](void* owned) noexcept { delete static_cast<Owned*>(owned); });
    const nb::ndarray<nb::numpy, uint8_t> view(bytes->data(), {bytes->size()}, owner);
    rows.append(nb::make_tuple(raw(name), std::string(name_of(array.dtype)), array.shape, view));
  }
  return rows;
}

std::vector<std::tuple<std::string, std::string, double>> profile(PythonModel& self,
                                                                  const std::vector<GivenArray>& given, int repeats) {
  const Model::Arrays inputs = to_arrays(given);
  const nb::gil_scoped_release release;
  std::vector<std::tuple<std::string, std::string, double>> rows;
  for (const KernelTime& time : self.model->profile(inputs, repeats))
    rows.emplace_back(time.kernel, time.operands, time.seconds);
  return rows;
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<PythonModel>(module, "Model")
      .def(
          "__init__",
          [](PythonModel* self, const std::filesystem::path& file, const std::string& device, int threads,
             bool allow_tf32, std::optional<int64_t> host_elements) {
            new (self)
                PythonModel(file, {device, threads, allow_tf32, host_elements.value_or(ModelOptions::kHostElements)});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("inputs", [](const PythonModel& self) { return describe(self.model->inputs()); })
      .def("outputs", [](const PythonModel& self) { return describe(self.model->outputs()); })
      .def("metadata",
           [](const PythonModel& self) {
             nb::dict entries;
             for (const auto& [key, text] : self.model->metadata()) entries[raw(key)] = raw(text);
             return entries;
           })
      .def(
          "statistics",
          [](const PythonModel& self) {
            const ModelStatistics all = self.model->statistics();
            return std::tuple(all.runs, all.plans, all.kernels, all.read_backs, all.weight_bytes, all.arena_bytes,
                              all.planning_seconds, all.launching_seconds, all.waiting_seconds);
          },
          WithoutGil())
      .def("run", run, nb::arg(), nb::arg().none())
      .def("profile", profile)
      .def_static("supported_ops", Model::supported_ops);
}

}  // namespace headrace
