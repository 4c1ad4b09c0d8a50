#include "engine/budgeted.h"

#include "engine/on_host.h"
#include "runtime/fitting.h"
#include "support/reference.h"

namespace headrace::testing {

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
  run_on_host(*executable, case_, addresses, expected_, std::move(poll));
  return *executable;
}

}  // namespace headrace::testing
