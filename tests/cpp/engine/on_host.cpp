#include "engine/on_host.h"

#include <gtest/gtest.h>

#include "support/reference.h"

namespace headrace::testing {
namespace {

HostTensor read(const TensorType& type, const Strides& strides, std::span<const float> memory) {
  HostTensor tensor{type};
  for (int64_t i = 0; i < type.elements(); ++i) {
    int64_t at = 0;
    int64_t rest = i;
    for (size_t axis = type.rank(); axis-- > 0; rest /= type.shape[axis]) at += rest % type.shape[axis] * strides[axis];
    tensor.values.push_back(memory[at]);
  }
  return tensor;
}

}  // namespace

std::vector<std::byte> bytes_of(const HostTensor& tensor) {
  std::vector<std::byte> bytes(tensor.type.bytes());
  for (size_t i = 0; i < tensor.values.size(); ++i) encode(DType::kFloat32, tensor.values[i], &bytes[4 * i]);
  return bytes;
}

void run_on_host(Executable& executable, const GraphCase& graph_case, std::span<const void* const> inputs,
                 const std::vector<HostTensor>& expected, std::function<void()> poll) {
  std::vector<std::vector<float>> results;
  std::vector<void*> outputs;
  for (const HostTensor& tensor : expected) outputs.push_back(results.emplace_back(tensor.values.size()).data());
  executable.run({.inputs = inputs, .outputs = outputs, .numbers = graph_case.numbers, .poll = std::move(poll)});
  for (size_t i = 0; i < expected.size(); ++i) {
    const HostTensor result = read(expected[i].type, graph_case.graph.outputs()[i].strides, results[i]);
    EXPECT_LT(relative_l2_error(result, expected[i]), kFidelityBound);
  }
}

}  // namespace headrace::testing
