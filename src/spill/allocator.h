// One GPU's caching allocator, with PyTorch's rules for streams and graphs. Any thread may call.
//
// A freed block is reused only by the stream that it was allocated on, so the stream's order keeps its users apart.
#pragma once

#include <compare>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "spill/heap.h"
#include "spill/page_table.h"
#include "spill/young_blocks.h"

namespace headrace::spill {

// Names the private pool of one or more graphs. {0, 0} is everyone else's pool.
using PoolId = std::pair<unsigned long long, unsigned long long>;

// Called with the allocator locked.
struct Listeners {
  // A block was given host pages.
  std::function<void()> on_spill = [] {};
  // `rebalance` is due: once in each kCalmTime while blocks are on the host, and when short-lived ones lack room.
  std::function<void()> on_move_due = [] {};
  std::function<Time()> now = std::chrono::steady_clock::now;
  // The first block is about to spill, unless so many bytes of the card become free.
  std::function<void(int64_t)> on_card_full = [](int64_t) {};
};

class Allocator {
 public:
  // Cached pages go to spilled blocks only after so long without use. Taking them at once would push the next step's
  // short-lived blocks, the busiest of all, out to the host.
  static constexpr std::chrono::seconds kCalmTime{1};

  Allocator(int device_index, Driver& driver, HostBudget& host, Listeners listeners = {});

  // Null only for zero bytes. Throws OutOfMemoryError, after which the allocator still works.
  Address allocate(int64_t bytes, Stream stream);
  void free(Address address);
  // Keeps the block from reuse until what `stream` has queued by the time of the free is done. False if it is not ours.
  bool record_stream(Address address, Stream stream);

  // Between these two, streams that pass the filter allocate from the pool, and nothing may wait for the GPU.
  void begin_capture(PoolId pool, std::function<bool(Stream)> filter);
  void end_capture(PoolId pool);
  // Undoes one begin_capture. Until the last, the pool keeps every page that it has used, since its graphs use them.
  void release_pool(PoolId pool);

  void empty_cache();
  // No thread may launch work on this GPU during these two. They do nothing during a capture.
  // Sends older blocks to the host if short-lived ones have been spilling, and else moves back what there is room for.
  void rebalance();
  void move_out(int64_t free_bytes);

  // Spills once this share of the card is taken.
  void set_memory_fraction(double fraction);
  double memory_fraction();
  int64_t bytes_without_spilling();
  Statistics statistics();
  void reset_peaks();
  void reset_totals();

 private:
  struct HeapKey {
    PoolId pool;
    Stream stream;
    SizeClass size_class;
    auto operator<=>(const HeapKey&) const = default;
  };

  struct Block {
    Range range;
    int64_t requested_bytes;
    HeapKey key;
    Heap* heap;
    int64_t number;  // Among the large ones.
    bool was_born_spilled;
    // Once the block is freed, each of these streams is exchanged for an event.
    std::vector<Stream> other_streams;
    std::vector<Event> events;
  };

  struct Pool {
    int graph_count = 0;
    std::set<Range> used_ranges;
  };

  struct Capture {
    PoolId pool;
    std::function<bool(Stream)> filter;
  };

  PoolId pool_of(Stream stream) const;
  std::optional<Range> place(Heap& heap, int64_t bytes, SizeClass size_class, Fallback fallback);
  void record_events(Block& block);
  void collect_waiting_blocks();
  void finish_waiting_blocks();
  void recycle(const Block& block);
  // Those that hold nothing but blocks that are no longer young. The oldest, which are usually weights, come last.
  std::vector<Address> resting_pages() const;
  void remind_of_spilled_blocks();
  [[noreturn]] void refuse(int64_t bytes);

  const int device_index_;
  Driver& driver_;
  HostBudget& host_;
  const Listeners listeners_;
  const int64_t total_bytes_;

  std::mutex mutex_;
  Statistics statistics_;
  PageTable pages_;
  YoungBlocks young_;
  std::map<HeapKey, Heap> heaps_;
  std::unordered_map<Address, Block> blocks_;
  SpareNodes<decltype(blocks_)> spare_blocks_;
  // Freed, but perhaps still in use on another stream.
  std::deque<Block> waiting_blocks_;
  std::map<PoolId, Pool> pools_;
  std::vector<Capture> captures_;
  Time last_reminder_;
  double memory_fraction_ = 1;
};

}  // namespace headrace::spill
