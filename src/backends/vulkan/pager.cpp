// Weights and activations that wait on the host. Pages stay where they were made, and copies run in the one stream.
#include "backends/vulkan/driver/context.h"
#include "backends/vulkan/vulkan_backend.h"
#include "core/error.h"
#include "runtime/bounded_pager.h"

namespace headrace {
namespace vulkan {
namespace {

Use use_of(Place place) { return place == Place::kDevice ? Use::kDevice : Use::kHost; }

class VulkanPages final : public Pages {
 public:
  VulkanPages(std::shared_ptr<Context> context, int64_t bytes, Place place)
      : buffer_(std::move(context), bytes, use_of(place)) {}

  std::byte* address() const override { return buffer_.address(); }
  void move_to(Place /*place*/) override { throw InternalError("Vulkan's pages do not move."); }
  void drop_host_memory() override {}

 private:
  Buffer buffer_;
};

class VulkanPager final : public BoundedPager {
 public:
  explicit VulkanPager(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  int64_t page_bytes() const override { return kPageBytes; }
  int64_t largest_bytes() const override { return context_->memory.largest_bytes(); }
  bool moves_pages() const override { return false; }
  int64_t free_bytes(Place place) const override {
    const auto lock = context_->lock();
    return context_->memory.free_bytes(use_of(place));
  }
  std::unique_ptr<Pages> allocate(int64_t bytes, Place place) override {
    return std::make_unique<VulkanPages>(context_, bytes, place);
  }

  void start_copy(Queue /*queue*/, Place /*place*/, size_t /*ticket*/, std::span<const std::byte> from,
                  void* to) override {
    context_->stream.copy(Range::of(from.data(), std::ssize(from)), to);
  }
  void await_copy(Queue /*queue*/, Place /*place*/, size_t /*ticket*/) override {}

 private:
  std::shared_ptr<Context> context_;
};

}  // namespace
}  // namespace vulkan

std::unique_ptr<Pager> make_vulkan_pager(std::shared_ptr<vulkan::Context> context) {
  return std::make_unique<vulkan::VulkanPager>(std::move(context));
}

}  // namespace headrace
