// Decides which memory, the card's or the host's, lies behind each page of addresses.
//
// A page with no user is idle. It stays mapped, which is the cache, and queued work may still touch it, so it is only
// unmapped after a wait for the whole GPU. Because idle memory can be mapped anywhere, a fragmented heap never spills.
#pragma once

#include <array>
#include <chrono>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "spill/driver.h"
#include "spill/host_budget.h"
#include "spill/statistics.h"

namespace headrace::spill {

using Time = std::chrono::steady_clock::time_point;

enum class Fallback { kNone, kHost };

class PageTable {
 public:
  // Left free on the card for what does not come through us: kernels loaded late, library handles, graphs.
  static constexpr int64_t kHeadroomBytes = int64_t{256} << 20;

  PageTable(Driver& driver, HostBudget& host, Statistics& statistics)
      : driver_(driver), host_(host), statistics_(statistics) {}

  // Puts memory behind the range, the card's as far as possible. False if there is too little.
  // Without `may_wait`, no page is unmapped.
  bool back(Range range, SizeClass size_class, Fallback fallback, bool may_wait);
  // The range must be backed.
  void add_user(Range range);
  void remove_user(Range range, Time now);

  // Gives the driver every idle page.
  void release_idle();

  // These three copy pages that are in use, so no thread may launch work meanwhile.
  // Moves host pages into the card's free memory, and into pages that have been idle since `idle_since`.
  // Leaves `kept_bytes` of those.
  void move_back(Time idle_since, int64_t kept_bytes);
  // Moves device pages to the host until the card has `bytes` free, or moves nothing if that cannot be reached.
  void move_out(int64_t bytes);
  // Moves the first `bytes` of these pages that are on the device to the host, as far as it has room.
  void move_out(std::span<const Address> addresses, int64_t bytes);

  void set_device_limit(int64_t bytes) { device_limit_pages_ = bytes / kPageBytes; }
  // What a new block could get without spilling, and by spilling.
  int64_t obtainable_bytes(Place place);

 private:
  struct Page {
    Memory memory;
    Place place;
    SizeClass size_class;
    int64_t users = 0;
    Time idle_since;
  };

  // Where the next pages of one place come from: those that may be created, and idle ones.
  struct Supply {
    Place place;
    int64_t creatable = 0;
    std::vector<Address> idle;
  };

  using Pages = std::map<Address, Page>;

  // The page that holds this address, or else the next.
  Pages::iterator page_from(Address address);
  Supply supply(Place place, SizeClass size_class, Range except = {}, Time idle_since = Time::max());
  int64_t count(const Supply& supply) const;
  std::optional<Memory> take(Supply& supply);
  std::optional<Memory> create(Place place);
  void destroy(Memory memory, Place place);
  void put_away(Memory memory, Place place);

  void map(Address address, const Page& page);
  Page unmap(Address address);
  bool move(Address address, Supply& destination);
  void count_page(const Page& page, int sign);
  void wait_once();

  Driver& driver_;
  HostBudget& host_;
  Statistics& statistics_;
  Pages pages_;
  // By page number. Activations come and go on a few pages, and the tree is no longer in the CPU's cache by the next.
  std::array<std::optional<Pages::iterator>, 64> recent_pages_;
  // Unmapped, but kept: making a host page takes a thousand times longer than making a device page.
  std::vector<Memory> spare_host_pages_;
  std::optional<Address> staging_address_;
  int64_t device_pages_ = 0, device_limit_pages_ = std::numeric_limits<int64_t>::max();
  // Within the present public call.
  bool has_waited_ = false;
};

}  // namespace headrace::spill
