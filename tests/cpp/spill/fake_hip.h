// HIP's functions on top of a FakeDriver. They are compiled against AMD's own header, so that a wrong constant, layout
// or order of arguments in the driver table fails a test.
#pragma once

#include "fake_driver.h"

namespace headrace::spill {

struct FakeHip {
  explicit FakeHip(int64_t card_bytes);
  ~FakeHip();
  FakeHip(const FakeHip&) = delete;
  FakeHip& operator=(const FakeHip&) = delete;

  // The card behind device 1 of 2.
  static constexpr int kDevice = 1;
  FakeDriver card;
  int current_device = 0, last_error = 0;
  // The faults of some releases.
  bool refuses_host_pages = false, puts_host_pages_on_card = false, keeps_old_pages = false;
  std::map<Address, Memory> first_page_at;
  std::map<Address, Range> regions;
};

}  // namespace headrace::spill
