#include "spill/heap.h"

#include <algorithm>

namespace headrace::spill {

void Heap::add_region(Range region) {
  regions_.push_back(region);
  add_gap(region);
}

std::optional<Range> Heap::take(int64_t bytes) {
  const auto best = gaps_by_size_.lower_bound({bytes, 0});
  if (best == gaps_by_size_.end()) return std::nullopt;
  const Range gap{best->second, best->first}, taken{gap.begin, bytes};
  remove_gap(gap);
  if (gap.bytes > bytes) add_gap({taken.end(), gap.bytes - bytes});
  ++taken_count_;
  return taken;
}

// Regions may happen to be adjacent, but drivers refuse a copy that spans two of them.
void Heap::give_back(Range range) {
  --taken_count_;
  if (const auto next = gap_bytes_at_.find(range.end()); next != gap_bytes_at_.end() && !starts_region(range.end())) {
    range.bytes += next->second;
    remove_gap({next->first, next->second});
  }
  if (auto previous = gap_bytes_at_.lower_bound(range.begin); previous != gap_bytes_at_.begin()) {
    --previous;
    if (const Range gap{previous->first, previous->second}; gap.end() == range.begin && !starts_region(range.begin)) {
      range = {gap.begin, gap.bytes + range.bytes};
      remove_gap(gap);
    }
  }
  add_gap(range);
}

void Heap::add_gap(Range gap) {
  spare_places_.insert(gap_bytes_at_, {gap.begin, gap.bytes});
  spare_sizes_.insert(gaps_by_size_, {gap.bytes, gap.begin});
}

void Heap::remove_gap(Range gap) {
  spare_places_.keep(gap_bytes_at_.extract(gap.begin));
  spare_sizes_.keep(gaps_by_size_.extract({gap.bytes, gap.begin}));
}

bool Heap::starts_region(Address address) const {
  return std::ranges::find(regions_, address, &Range::begin) != regions_.end();
}

}  // namespace headrace::spill
