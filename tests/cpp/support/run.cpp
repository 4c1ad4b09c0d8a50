#include "support/run.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "support/workspace.h"

namespace headrace::testing {
namespace {

// Launched, recorded, replayed.
constexpr int kRuns = 3;

std::vector<HostTensor> run_repeatedly(Workspace& workspace, const std::vector<Workspace::Id>& results, int runs,
                                       const std::function<void(int)>& run) {
  std::vector<HostTensor> first;
  for (int i = 0; i < runs; ++i) {
    workspace.reset();
    run(i);
    workspace.fetch();
    std::vector<HostTensor> outputs;
    for (const Workspace::Id id : results) outputs.push_back(workspace.read(id));
    if (i == 0) {
      first = std::move(outputs);
    } else {
      EXPECT_TRUE(std::ranges::equal(first, outputs, same_bits)) << "Run " << i << " differs from the first.";
    }
  }
  return first;
}

}  // namespace

Value GraphCase::add_input(const Operand& operand) {
  inputs.push_back(operand.tensor);
  return graph.add_input(operand.layout, /*stable=*/true);
}

GraphCase single_op_case(const Op& op, const Operands& operands) {
  GraphCase result;
  std::vector<Value> values;
  for (const std::optional<Operand>& operand : operands)
    values.push_back(operand ? result.add_input(*operand) : kNoValue);
  result.graph.add_output(result.graph.add(op, values));
  return result;
}

RunResult run_graph(const std::shared_ptr<Device>& device, const GraphCase& graph_case,
                    std::optional<int64_t> arena_limit_bytes) {
  const Graph& graph = graph_case.graph;
  Workspace workspace(device->backend());
  std::vector<Workspace::Id> inputs(graph.input_count());
  for (Value value = 0; value < graph.size(); ++value) {
    if (const auto* input = graph[value].as<Input>()) {
      inputs[input->index] = workspace.add_input(input->layout, graph_case.inputs[input->index]);
    }
  }
  std::vector<Workspace::Id> outputs;
  for (const Output& output : graph.outputs()) {
    outputs.push_back(workspace.add_output({graph.dtype(output.value), graph.shape(output.value), output.strides}));
  }

  Executable executable(device, graph, arena_limit_bytes);
  RunResult result;
  result.outputs = run_repeatedly(workspace, outputs, kRuns, [&](int /*run*/) {
    std::vector<const void*> from;
    std::vector<void*> to;
    for (const Workspace::Id id : inputs) from.push_back(workspace.address(id));
    for (const Workspace::Id id : outputs) to.push_back(workspace.address(id));
    executable.run({.inputs = from, .outputs = to, .numbers = graph_case.numbers});
  });
  for (const std::string_view name : executable.kernel_names()) result.kernels.emplace_back(name);
  result.replays = executable.replays();
  result.arena_bytes = executable.arena_bytes();
  return result;
}

RunResult run_kernel(Backend& backend, const Op& op, const Operands& operands, const Placement& placement,
                     bool replay) {
  const std::unique_ptr<Kernel> kernel = backend.prepare({op, placement.operands, placement.result});
  SCOPED_TRACE(kernel->name());
  Workspace workspace(backend);
  std::vector<Workspace::Id> inputs(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto& operand = operands[i];
    const auto& layout = placement.operands[i];
    if (operand && layout) inputs[i] = workspace.add_input(*layout, operand->tensor);
  }
  const Workspace::Id output =
      placement.overwritten_operand ? inputs[*placement.overwritten_operand] : workspace.add_output(placement.result);
  workspace.allow_writes(output);
  const Workspace::Id scratch = workspace.add_scratch(kernel->scratch_bytes());

  const auto launch = [&](Queue queue) {
    std::vector<const void*> from;
    for (size_t i = 0; i < operands.size(); ++i) from.push_back(operands[i] ? workspace.address(inputs[i]) : nullptr);
    kernel->launch({queue, from, workspace.address(output), workspace.address(scratch)});
  };
  std::unique_ptr<Recording> recording;
  const auto run = [&](int count) {
    backend.submit({}, [&] {
      if (count == 0 || !backend.capabilities().records) return launch({});
      if (!recording) recording = backend.record(launch);
      recording->replay({});
    });
  };
  return {run_repeatedly(workspace, {output}, replay ? kRuns : 1, run), {std::string(kernel->name())}};
}

}  // namespace headrace::testing
