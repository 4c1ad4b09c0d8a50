// A limit on what several models together hold on one device, kept by moving their weights to the host and back.
#pragma once

#include <atomic>
#include <limits>
#include <map>

#include "runtime/device.h"

namespace headrace {

class Budget;

// One model's part in a budget.
struct Tenant {
  std::shared_ptr<Budget> budget;
  // Its tensors on the device that are in no block. They count, but cannot move.
  std::atomic<int64_t> fixed_bytes = 0;
  // What its running calls keep in the host's tensors, from one plan for a later one. That counts likewise.
  std::atomic<int64_t> waiting_bytes = 0;
  // It runs once between others' runs, as a VAE does, so moving their weights for it is paid for on each run.
  std::atomic<bool> runs_between_others = false;
  // For blocks that cannot move later, when a run needs the room that they would take.
  std::atomic<bool> allocates_on_host = false;
};

// Weights that move together. Whoever views them keeps the block alive; the budget does not.
struct Block {
  std::unique_ptr<Pages> pages;
  int64_t bytes = 0;
  Place place = Place::kDevice;
  bool has_host_memory = false;
  const Tenant* tenant = nullptr;  // Only to be compared.
  int64_t last_use = 0;

  void move_to(Place new_place);
};

using Blocks = std::vector<std::shared_ptr<Block>>;

// Which weights go in one block, and where.
struct BlockLayout {
  std::vector<size_t> weights;
  std::vector<int64_t> offsets_bytes;
  int64_t bytes = 0;
};

struct WeightUsage {
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  int64_t pinned_bytes = 0;  // Also counts what is kept on the host for blocks that are now on the device.
};

// Where plans keep activations on the host. Those of a budget share one, which lives as long as any of them.
struct HostArena {
  std::unique_ptr<Pages> pages;
  int64_t bytes = 0;
};

// What may still be pinned. Pinned memory cannot be reclaimed, so taking the last would get the process killed.
int64_t spare_host_bytes(const Pager& pager, int64_t freed_bytes = 0);

// What a run needs.
struct Needs {
  Blocks resident;
  int64_t arena_bytes = 0;
  int64_t host_bytes = 0;
};

class Budget : public std::enable_shared_from_this<Budget> {
 public:
  // Leaves what is free as the only limit.
  static constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max() / 4;

  Budget(std::shared_ptr<Device> device, int64_t limit_bytes) : device_(std::move(device)), limit_bytes_(limit_bytes) {}

  const std::shared_ptr<Device>& device() const { return device_; }
  std::shared_ptr<Tenant> add_tenant();

  // Groups neighbours among weights of these sizes. Empty on the CPU, or if they are very small.
  std::vector<BlockLayout> lay_out(std::span<const int64_t> weight_bytes) const;
  // Throws OutOfMemoryError unless device and host together can take new blocks of `bytes` in all, when filling them
  // frees `freed_host_bytes`.
  void require_space(int64_t bytes, int64_t freed_host_bytes) const;
  // On the device while there is room, and after that on the host.
  std::shared_ptr<Block> allocate(const Tenant& tenant, int64_t bytes);
  // Null if the address is in no block.
  std::shared_ptr<Block> find(const void* address) const;
  // Those on the device that could leave it.
  Blocks movable_blocks() const;
  // What the other tenants would hold in blocks that can move, if there were room.
  int64_t others_bytes(const Tenant& tenant) const;
  // Of one tenant, or of all.
  WeightUsage usage(const Tenant* tenant = nullptr) const;

  // For the arena and blocks, in a run whose inputs and outputs take `argument_bytes`. It is less than the limit allows
  // if other programs have taken the memory.
  int64_t room_bytes(int64_t argument_bytes) const;
  // Whether that is so now.
  bool is_short_of_memory() const;
  // Such a run can start with nothing moved.
  bool is_ready(const Needs& needs, int64_t argument_bytes) const;
  // Brings blocks to the device, leaves space for the arena, all within `room_bytes`, and grows the host arena. The
  // arena's idle part goes first, then idle models, then the tenant's other blocks.
  void make_room(const Tenant& tenant, const Needs& needs, int64_t room_bytes);
  // Throws OutOfMemoryError if the host has too little for that.
  void require_room(const Tenant& tenant, const Needs& needs, int64_t room_bytes) const;
  std::shared_ptr<HostArena> host_arena();
  int64_t host_arena_bytes() const;
  // Frees the host arena, and what is kept for blocks that are on the device. False if there was none.
  bool drop_idle_host_memory();
  void note_use(const Blocks& blocks);
  // Throws OutOfMemoryError for a run whose arena and blocks take `needed_bytes`, which is more than its room.
  [[noreturn]] void refuse(int64_t needed_bytes, int64_t argument_bytes) const;

 private:
  Blocks living_blocks() const;
  // Those that `make_room` sends to the host. Throws as `require_room` does.
  Blocks leaving_blocks(const Tenant& tenant, const Needs& needs, int64_t room_bytes) const;
  int64_t loose_bytes() const;
  // With the blocks on a device whose pages cannot move.
  int64_t fixed_bytes() const;
  int64_t possible_bytes() const;
  int64_t allowed_bytes(int64_t limit_bytes, int64_t argument_bytes) const;
  int64_t least_limit_bytes(int64_t needed_bytes, int64_t argument_bytes) const;
  void require_host(int64_t bytes, int64_t freed_bytes = 0) const;

  std::shared_ptr<Device> device_;
  int64_t limit_bytes_;
  // The device's mutex guards the rest.
  std::vector<std::weak_ptr<Tenant>> tenants_;
  std::map<const std::byte*, std::weak_ptr<Block>> blocks_;
  std::weak_ptr<HostArena> host_arena_;
};

}  // namespace headrace
