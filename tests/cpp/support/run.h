// Running a graph or a single kernel on a device. Both fail the test on a stray write, or if two runs differ in a bit.
#pragma once

#include <string>

#include "runtime/executable.h"
#include "support/operand.h"

namespace headrace::testing {

// A graph with the values of its inputs.
struct GraphCase {
  Graph graph;
  std::vector<HostTensor> inputs;
  std::vector<Scalar> numbers;

  Value add_input(const Operand& operand);
};

GraphCase single_op_case(const Op& op, const Operands& operands);

struct RunResult {
  std::vector<HostTensor> outputs;
  std::vector<std::string> kernels;
  int64_t replays = 0;
  int64_t arena_bytes = 0;
};

// Through the passes, the planner and the runtime, often enough for a recording to be made and replayed.
RunResult run_graph(const std::shared_ptr<Device>& device, const GraphCase& graph_case,
                    std::optional<int64_t> arena_limit_bytes = {});

// Where one kernel's operands and result lie.
struct Placement {
  std::string name;
  std::vector<std::optional<Layout>> operands;
  Layout result;
  std::optional<size_t> overwritten_operand;
};

// Straight through the back end, with poisoned scratch: launched, and if `replay` is set also recorded and replayed.
RunResult run_kernel(Backend& backend, const Op& op, const Operands& operands, const Placement& placement, bool replay);

}  // namespace headrace::testing
