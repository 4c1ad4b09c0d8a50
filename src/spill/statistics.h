// One GPU's counters, in the shape of torch.cuda.memory_stats.
#pragma once

#include <algorithm>
#include <cstdint>

namespace headrace::spill {

// Small blocks are kept apart, so that a long-lived scalar does not cut a large free range in two.
enum class SizeClass { kSmall, kLarge };

struct Gauge {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void add(int64_t change) {
    current += change;
    peak = std::max(peak, current);
    (change > 0 ? allocated : freed) += change > 0 ? change : -change;
  }
};

struct Gauges {
  Gauge all, small, large;

  void add(SizeClass size_class, int64_t change) {
    all.add(change);
    (size_class == SizeClass::kSmall ? small : large).add(change);
  }
};

struct Statistics {
  Gauges blocks, block_bytes, requested_bytes;
  // These also count freed blocks that another stream may still be using.
  Gauges active_blocks, active_bytes;
  // All device pages, and the host pages in use. Hosts take reserved less active to be free memory on the card.
  Gauges pages, reserved_bytes;
  // The host pages in use.
  Gauges spilled_bytes;
  int64_t moved_back_bytes = 0, refusals = 0, synchronizations = 0, pages_created = 0, pages_destroyed = 0;

  void reset_peaks() {
    for_each_gauge([](Gauge& gauge) { gauge.peak = gauge.current; });
  }

  void reset_totals() {
    for_each_gauge([](Gauge& gauge) { gauge.allocated = gauge.freed = 0; });
    moved_back_bytes = refusals = synchronizations = pages_created = pages_destroyed = 0;
  }

 private:
  void for_each_gauge(void (*change)(Gauge&)) {
    for (Gauges* gauges : {&blocks, &block_bytes, &requested_bytes, &active_blocks, &active_bytes, &pages,
                           &reserved_bytes, &spilled_bytes}) {
      for (Gauge* gauge : {&gauges->all, &gauges->small, &gauges->large}) change(*gauge);
    }
  }
};

}  // namespace headrace::spill
