// A float32 graph as one model of a budget, with its weights in that budget's blocks.
#pragma once

#include "runtime/budget.h"
#include "support/run.h"

namespace headrace::testing {

// What a budget never takes of the host's memory.
constexpr int64_t kHostMarginBytes = int64_t{512} << 20;

class Budgeted {
 public:
  Budgeted(Budget& budget, GraphCase graph_case);

  // Puts the weights in new blocks.
  void load();
  void fit();
  void rehearse() const;
  // Fails the test unless the results are right.
  const Executable& run(std::function<void()> poll = {});
  WeightUsage usage() const { return tenant->budget->usage(tenant.get()); }

  std::shared_ptr<Tenant> tenant;
  std::unique_ptr<Executable> executable;
  std::vector<const void*> addresses;

 private:
  GraphCase case_;
  std::vector<HostTensor> expected_;
  std::vector<std::vector<std::byte>> inputs_;
  Blocks blocks_;
};

}  // namespace headrace::testing
