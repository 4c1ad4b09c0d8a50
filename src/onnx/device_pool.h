// Device memory for what outlives one plan: weights, uploads, and the values that cross a cut.
#pragma once

#include <map>

#include "runtime/device.h"

namespace headrace::onnx {

// The same requests in the same order get the same addresses, which keeps recordings valid. A freed range is handed out
// again at once, so all work on it must go to one queue. The pool must outlive what it hands out.
class DevicePool {
 public:
  explicit DevicePool(Device& device) : device_(device) {}

  std::shared_ptr<std::byte> allocate(int64_t bytes);

 private:
  struct Block {
    std::unique_ptr<Arena> arena;
    std::map<int64_t, int64_t> gaps;  // Offset and size, in bytes.
  };

  void release(size_t block, int64_t offset_bytes, int64_t bytes);

  Device& device_;
  std::vector<Block> blocks_;
};

}  // namespace headrace::onnx
