#include "engine/budgeted.h"

#include <gtest/gtest.h>

#include "runtime/fitting.h"
#include "support/reference.h"

namespace headrace::testing {
namespace {

constexpr double kFidelityBound = 1e-4;

std::vector<std::byte> bytes_of(const HostTensor& tensor) {
  std::vector<std::byte> bytes(tensor.type.bytes());
  for (size_t i = 0; i < tensor.values.size(); ++i) encode(DType::kFloat32, tensor.values[i], &bytes[4 * i]);
  return bytes;
}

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

Budgeted::Budgeted(Budget& budget, GraphCase graph_case)
    : tenant(budget.add_tenant()), case_(std::move(graph_case)), expected_(evaluate(case_.graph, case_.inputs)) {
  for (const HostTensor& input : case_.inputs) inputs_.push_back(bytes_of(input));
  load();
  fit();
}

void Budgeted::load() {
  blocks_.clear();
  addresses.clear();
  for (const auto& input : inputs_) addresses.push_back(input.data());
  std::vector<int64_t> indices, sizes;
  for (Value value = 0; value < case_.graph.size(); ++value) {
    const auto* input = case_.graph[value].as<Input>();
    if (input == nullptr || !input->stable) continue;
    indices.push_back(input->index);
    sizes.push_back(std::ssize(inputs_[input->index]));
  }
  for (const BlockLayout& layout : tenant->budget->lay_out(sizes)) {
    blocks_.push_back(tenant->budget->allocate(*tenant, layout.bytes));
    for (size_t i = 0; i < layout.weights.size(); ++i) {
      std::byte* address = blocks_.back()->pages->address() + layout.offsets_bytes[i];
      std::ranges::copy(inputs_[indices[layout.weights[i]]], address);
      addresses[indices[layout.weights[i]]] = address;
    }
  }
}

void Budgeted::fit() { executable = fit_to_budget(tenant, case_.graph, addresses); }

void Budgeted::rehearse() const { require_fit(tenant, case_.graph, addresses); }

const Executable& Budgeted::run(std::function<void()> poll) {
  std::vector<std::vector<float>> results;
  std::vector<void*> outputs;
  for (const HostTensor& expected : expected_) outputs.push_back(results.emplace_back(expected.values.size()).data());
  executable->run({.inputs = addresses, .outputs = outputs, .numbers = case_.numbers, .poll = std::move(poll)});
  for (size_t i = 0; i < expected_.size(); ++i) {
    const HostTensor result = read(expected_[i].type, case_.graph.outputs()[i].strides, results[i]);
    EXPECT_LT(relative_l2_error(result, expected_[i]), kFidelityBound);
  }
  return *executable;
}

}  // namespace headrace::testing
