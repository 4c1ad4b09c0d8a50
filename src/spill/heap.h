// Best-fit allocation of addresses. Whether memory lies behind them is the page table's concern.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "spill/driver.h"
#include "spill/spare_nodes.h"

namespace headrace::spill {

class Heap {
 public:
  void add_region(Range region);
  const std::vector<Range>& regions() const { return regions_; }

  std::optional<Range> take(int64_t bytes);
  void give_back(Range range);
  bool is_unused() const { return taken_count_ == 0; }

 private:
  void add_gap(Range gap);
  void remove_gap(Range gap);
  bool starts_region(Address address) const;

  std::vector<Range> regions_;
  std::map<Address, int64_t> gap_bytes_at_;
  std::set<std::pair<int64_t, Address>> gaps_by_size_;
  SpareNodes<decltype(gap_bytes_at_)> spare_places_;
  SpareNodes<decltype(gaps_by_size_)> spare_sizes_;
  int64_t taken_count_ = 0;
};

}  // namespace headrace::spill
