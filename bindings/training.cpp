// Lets capture follow gradients through a graph, and run the graph forward and backward.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "call.h"
#include "gradients/flow.h"
#include "runtime/training_step.h"

namespace headrace {
namespace {

struct PythonStep {
  std::unique_ptr<TrainingStep> step;

  PythonStep(const std::shared_ptr<Device>& device, const Graph& graph, std::vector<int64_t> sources,
             int64_t bucket_bytes, std::optional<int64_t> lease_limit_bytes, bool saves_memory) {
    const nb::gil_scoped_release release;
    step = std::make_unique<TrainingStep>(
        device, graph, TrainingOptions{std::move(sources), bucket_bytes, lease_limit_bytes, saves_memory});
  }
  ~PythonStep() {
    const nb::gil_scoped_release release;
    step.reset();
  }
  PythonStep(const PythonStep&) = delete;
  PythonStep& operator=(const PythonStep&) = delete;
};

std::byte* to_lease(uintptr_t address) { return static_cast<std::byte*>(to_pointers({address})[0]); }

auto seeds_of(const PythonStep& self) {
  std::vector<std::tuple<int64_t, int32_t>> seeds;
  for (const gradients::Seed& seed : self.step->graph().seeds) seeds.emplace_back(seed.output, seed.phase);
  return seeds;
}

auto targets_of(const PythonStep& self) {
  const gradients::TrainingGraph& training = self.step->graph();
  std::vector<std::tuple<bool, int64_t, int32_t, DType, Shape, Strides>> targets;
  for (const Output& output : std::span(training.graph.outputs()).last(training.targets.size())) {
    const gradients::Target& target = training.targets[targets.size()];
    const TensorType& type = training.graph.type(output.value);
    targets.emplace_back(target.is_output, target.index, output.phase, type.dtype, type.shape, output.strides);
  }
  return targets;
}

}  // namespace

void bind_training(nb::module_& module) {
  using gradients::Tracker;
  nb::class_<Tracker>(module, "Tracker")
      .def(nb::init<>())
      .def("add_source", &Tracker::add_source)
      .def("needs_gradient", &Tracker::needs_gradient)
      .def("has_rules_for_new_nodes", &Tracker::has_rules_for_new_nodes);

  nb::class_<PythonStep>(module, "TrainingStep")
      .def(nb::init<const std::shared_ptr<Device>&, const Graph&, std::vector<int64_t>, int64_t, std::optional<int64_t>,
                    bool>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("seeds", seeds_of)
      .def("targets", targets_of)
      .def("targets_reached_by", [](const PythonStep& self,
                                    const std::vector<int64_t>& seeds) { return self.step->targets_reached_by(seeds); })
      .def("inputs_read_from", [](const PythonStep& self, int32_t phase) { return self.step->inputs_read_from(phase); })
      .def("lease_bytes", [](const PythonStep& self) { return self.step->lease_bytes(); })
      .def("stretches", [](const PythonStep& self) { return self.step->recomputation().stretches; })
      .def("kernel_names", [](const PythonStep& self, int32_t phase) { return self.step->kernel_names(phase); })
      .def("replays", [](const PythonStep& self) { return self.step->replays(); })
      .def(
          "release", [](PythonStep& self) { self.step->release(); }, WithoutGil())
      .def(
          "run",
          [](PythonStep& self, int32_t phase, uintptr_t lease, const Addresses& inputs, const Addresses& outputs,
             std::vector<Scalar> numbers, uintptr_t stream) {
            self.step->run(phase, to_lease(lease), Call(inputs, outputs, std::move(numbers), stream).arguments());
          },
          WithoutGil())
      .def(
          "profile",
          [](PythonStep& self, int32_t phase, uintptr_t lease, const Addresses& inputs, const Addresses& outputs,
             std::vector<Scalar> numbers, uintptr_t stream, int repeats) {
            const Call call(inputs, outputs, std::move(numbers), stream);
            return to_rows(self.step->profile(phase, to_lease(lease), call.arguments(), repeats));
          },
          WithoutGil());
}

}  // namespace headrace
