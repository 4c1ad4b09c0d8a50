// What a device with memory of its own provides, so that weights and activations can wait on the host.
#pragma once

#include "runtime/backend.h"

namespace headrace {

enum class Place : uint8_t { kDevice, kHost };

// Memory at a fixed address, which kernels can use in either place, though slowly on the host.
class Pages {
 public:
  virtual ~Pages() = default;
  virtual std::byte* address() const = 0;
  // Keeps the contents, and waits for all queued work first. Host memory is slow to make, so it is kept once made.
  // Throws OutOfMemoryError, and stays where it was, if the other place has too little.
  virtual void move_to(Place place) = 0;
  // Frees the host memory that was kept for pages that are on the device.
  virtual void drop_host_memory() = 0;
};

class Pager {
 public:
  virtual ~Pager() = default;
  virtual int64_t page_bytes() const = 0;
  // If not, pages stay where they were made.
  virtual bool moves_pages() const = 0;
  virtual int64_t free_bytes(Place place) const = 0;
  // The most of the device's free bytes that it may yet refuse to give.
  virtual int64_t withheld_bytes() const { return 0; }
  // A whole number of pages, which may outlive the pager.
  virtual std::unique_ptr<Pages> allocate(int64_t bytes, Place place) = 0;

  // Starts a copy when the work now in `queue` has finished, and lets later work run beside it. Copies to one place
  // finish in the order in which they start, and `ticket` is a small number that names this one among them. Both are
  // called inside Backend::submit.
  virtual void start_copy(Queue queue, Place place, size_t ticket, std::span<const std::byte> from, void* to) = 0;
  // Makes later work in `queue` wait for that copy.
  virtual void await_copy(Queue queue, Place place, size_t ticket) = 0;
};

}  // namespace headrace
