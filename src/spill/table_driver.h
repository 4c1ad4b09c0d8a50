// A Driver made of a library's functions. CUDA's and HIP's take the same arguments, under other names. The few parts of
// their stable binary interfaces that we need are declared here, so that a build made without either toolkit can spill.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "os/library.h"
#include "spill/driver.h"

namespace headrace::spill {

struct DriverTable {
  os::Library library;
  const char* product = nullptr;
  const char* requirement = nullptr;  // "NVIDIA's driver 535 or later"
  // Gives the text for a status that is not success, and leaves no trace of it in the library.
  const char* (*take_error)(const DriverTable& table, int status) = nullptr;
  const char *exchange_capture_mode, *memory_info, *reserve, *unreserve, *create, *release, *map, *set_access, *unmap,
      *copy, *create_event, *record_event, *query_event, *destroy_event, *synchronize;

  void* find(const char* name) const;
  // False on the one failure that the caller expects.
  bool check(const char* name, int status, int expected_status) const;
};

template <class... Arguments>
class Function {
 public:
  Function(const DriverTable& table, const char* name)
      : table_(table), name_(name), function_(reinterpret_cast<int (*)(Arguments...)>(table.find(name))) {}

  void operator()(Arguments... arguments) const { succeeds_unless(0, arguments...); }
  void unchecked(Arguments... arguments) const noexcept { function_(arguments...); }
  bool succeeds_unless(int expected_status, Arguments... arguments) const {
    return table_.check(name_, function_(arguments...), expected_status);
  }

 private:
  const DriverTable& table_;
  const char* name_;
  int (*function_)(Arguments...);
};

class TableDriver : public Driver {
 public:
  int64_t total_bytes() override { return free_and_total_bytes().second; }
  int64_t free_bytes() override { return free_and_total_bytes().first; }
  std::optional<Address> reserve(int64_t bytes) override;
  void unreserve(Range range) override { in_scope(unreserve_, range.begin, range.bytes); }
  std::optional<Memory> create_page(Place place) override;
  void destroy_page(Memory memory) override { in_scope(release_, memory); }
  void map_page(Address address, Memory memory) override;
  void unmap_page(Address address) override { in_scope(unmap_, address, kPageBytes); }
  void copy_page(Address from, Address to) override;
  Event record_event(Stream stream) override;
  bool is_reached(Event event) override;
  void destroy_event(Event event) override { in_scope(destroy_event_, event); }
  void synchronize() override;

 protected:
  // What makes one GPU the thread's current one: CUDA's context, or HIP's device number.
  using Context = intptr_t;

  struct Location {  // CUmemLocation, hipMemLocation
    int type, id;
  };
  static constexpr int kOnDevice = 1;

  explicit TableDriver(const DriverTable& table) : table_(table) {}

  // Makes it current, and returns what `leave` needs to undo that.
  virtual Context enter(Context context) const = 0;
  virtual void leave(Context earlier) const noexcept = 0;
  virtual Context context_of(Stream stream) const = 0;

  // Enabling peer access, as PyTorch does before a copy between GPUs, has no effect on mapped pages.
  void allow_access(int device) { access_.push_back({{kOnDevice, device}, kReadWrite}); }

  void in_scope(const auto& function, auto... arguments) const {
    const Scope scope(*this, context_);
    function(arguments...);
  }

  const DriverTable table_;
  // Set by the subclass's constructor.
  Context context_ = 0;
  Location device_{}, host_{};

 private:
  static constexpr int kReadWrite = 3, kRelaxed = 2;

  struct PageProperties {  // CUmemAllocationProp, hipMemAllocationProp
    int type, handle_types;
    Location location;
    uint64_t unused[2];
  };

  struct Access {  // CUmemAccessDesc, hipMemAccessDesc
    Location location;
    int flags;
  };

  // Makes the context current, and lets the thread call the driver while some graph is being captured.
  class Scope {
   public:
    Scope(const TableDriver& driver, Context context) : driver_(driver), earlier_(driver.enter(context)) {
      driver_.exchange_capture_mode_.unchecked(&capture_mode_);
    }
    ~Scope() {
      driver_.exchange_capture_mode_.unchecked(&capture_mode_);
      driver_.leave(earlier_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const TableDriver& driver_;
    Context earlier_;
    int capture_mode_ = kRelaxed;
  };

  std::pair<int64_t, int64_t> free_and_total_bytes() const;

  Function<int*> exchange_capture_mode_{table_, table_.exchange_capture_mode};
  Function<size_t*, size_t*> memory_info_{table_, table_.memory_info};
  Function<Address*, size_t, size_t, Address, uint64_t> reserve_{table_, table_.reserve};
  Function<Address, size_t> unreserve_{table_, table_.unreserve};
  Function<Memory*, size_t, const PageProperties*, uint64_t> create_{table_, table_.create};
  Function<Memory> release_{table_, table_.release};
  Function<Address, size_t, size_t, Memory, uint64_t> map_{table_, table_.map};
  Function<Address, size_t, const Access*, size_t> set_access_{table_, table_.set_access};
  Function<Address, size_t> unmap_{table_, table_.unmap};
  Function<Address, Address, size_t> copy_{table_, table_.copy};
  Function<Event*, unsigned> create_event_{table_, table_.create_event};
  Function<Event, Stream> record_event_{table_, table_.record_event};
  Function<Event> query_event_{table_, table_.query_event};
  Function<Event> destroy_event_{table_, table_.destroy_event};
  Function<> synchronize_{table_, table_.synchronize};
  std::vector<Access> access_;
};

}  // namespace headrace::spill
