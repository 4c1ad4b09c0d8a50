// The CPU posing as a card with memory of its own, which is as unforgiving as a real one may be.
#pragma once

#include "runtime/device.h"

namespace headrace::testing {

struct FakeCard {
  static constexpr int64_t kPageBytes = 4096;

  int64_t device_capacity_bytes = int64_t{1} << 30;
  int64_t withheld_bytes = 0;  // Counted as free, but never given.
  bool admits_withholding = true;
  int64_t host_capacity_bytes = int64_t{1} << 32;
  bool moves_pages = true;
  int64_t device_bytes = 0, peak_device_bytes = 0;  // The arena and pages.
  int64_t host_bytes = 0;
  int64_t moves = 0, recordings = 0, copies_in_flight = 0;
};

// A streamed copy poisons its target when it starts and fills it only when awaited, so that a kernel which uses that
// memory in between spoils the result, and its source must not change meanwhile. The card must outlive the device and
// all its pages.
std::shared_ptr<Device> make_fake_gpu(FakeCard& card);

}  // namespace headrace::testing
