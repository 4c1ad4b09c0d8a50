// Tensors laid out in device memory, with poison around them and in their gaps.
#pragma once

#include <vector>

#include "runtime/backend.h"
#include "support/host_tensor.h"

namespace headrace::testing {

// NaN in every float type, -1 in the integers and no valid bool: a stray read or an unwritten result shows.
constexpr std::byte kPoison{0xff};

// One at a time on each back end, since they share an arena.
class Workspace {
 public:
  using Id = size_t;

  explicit Workspace(Backend& backend) : backend_(backend) {}

  // Each is aligned no better than its layout promises.
  Id add_input(const Layout& layout, const HostTensor& contents);
  Id add_output(const Layout& layout);
  Id add_scratch(int64_t bytes);
  void allow_writes(Id id);

  // Puts the device's memory in its first state. Addresses hold from the first call on.
  void reset(Queue queue = {});
  std::byte* address(Id id) const { return arena_->base() + buffers_[id].offset_bytes; }
  // Waits for the queue and downloads. Fails the test if a byte changed outside the writable elements.
  void fetch(Queue queue = {});
  // As of the last fetch.
  HostTensor read(Id id) const;

 private:
  struct Buffer {
    Layout layout;
    int64_t offset_bytes = 0;
    std::vector<int64_t> element_offsets;
  };

  int64_t extend(int64_t bytes, int64_t alignment_bytes);
  Id add(const Layout& layout);

  Backend& backend_;
  Arena* arena_ = nullptr;
  std::vector<Buffer> buffers_;
  std::vector<std::byte> before_, after_;
  std::vector<uint8_t> writable_;
};

}  // namespace headrace::testing
