#include "backends/vulkan/vulkan_backend.h"

#include <fmt/core.h>

#include <cstdlib>

#include "backends/vulkan/driver/context.h"
#include "backends/vulkan/kernels/kernels.h"
#include "backends/vulkan/kernels/spares.h"
#include "core/error.h"

namespace headrace {
namespace vulkan {
namespace {

// Each part is a dispatch of its own, so more would only hold more results at once.
constexpr int64_t kMostGroupedLinears = 24;
// The push constants' first two words are the first workgroup and the round.
constexpr size_t kFirstAddressWord = 2;

class VulkanArena final : public Arena {
 public:
  explicit VulkanArena(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  std::byte* base() const override { return buffer_ ? buffer_->address() : nullptr; }
  int64_t size_bytes() const override { return bytes_; }
  void resize(int64_t bytes) override {
    bytes = round_up(bytes, kPageBytes);
    if (bytes == bytes_) return;
    buffer_.reset();
    bytes_ = 0;
    if (bytes > 0) buffer_.emplace(context_, bytes, Use::kDevice);
    bytes_ = bytes;
  }

 private:
  std::shared_ptr<Context> context_;
  std::optional<Buffer> buffer_;
  int64_t bytes_ = 0;
};

class VulkanRecording final : public Recording {
 public:
  VulkanRecording(std::shared_ptr<Context> context, std::vector<Batch> batches)
      : context_(std::move(context)), batches_(std::move(batches)) {}
  ~VulkanRecording() override {
    const auto lock = context_->lock();
    context_->stream.recycle(std::move(batches_));
  }
  void replay(Queue /*queue*/) const override { context_->stream.replay(batches_); }

 private:
  std::shared_ptr<Context> context_;
  mutable std::vector<Batch> batches_;
};

class VulkanKernel final : public Kernel {
 public:
  VulkanKernel(std::shared_ptr<Context> context, const KernelSpec& spec, Recipe recipe)
      : context_(std::move(context)), recipe_(std::move(recipe)), result_bytes_(spec.result.span_bytes()) {
    note_size(spec.result);
    for (const std::optional<Layout>& operand : spec.operands) {
      operand_bytes_.push_back(operand ? operand->span_bytes() : 0);
      if (operand) note_size(*operand);
    }
    for (const Dispatch& dispatch : recipe_.dispatches) {
      if (4 * kFirstAddressWord + 8 * dispatch.addresses.size() + dispatch.push.size() > kPushBytes ||
          dispatch.table.size() > kLargestTableBytes) {
        throw InternalError(fmt::format("The arguments of the shader {} are too long.", dispatch.shader));
      }
      const Variant variant{dispatch.shader, dispatch.threads, dispatch.constants};
      pipelines_.push_back(context_->pipelines.find(variant, [&] { return spares_of(variant, recipe_.traits); }));
    }
  }

  std::string_view name() const override { return recipe_.name; }
  int64_t scratch_bytes() const override { return recipe_.scratch_bytes; }

  void launch(const Launch& launch) const override {
    if (largest_elements_ > UINT32_MAX) {
      throw OutOfMemoryError(fmt::format(
          "{} has a tensor of {} elements, but on Vulkan one may have 2^32. Set a memory_budget, which splits it.",
          name(), largest_elements_));
    }
    bool has_written = false;
    std::vector<Access> accesses;
    for (size_t i = 0; i < recipe_.dispatches.size(); ++i) {
      const Dispatch& dispatch = recipe_.dispatches[i];
      Grid grid{context_->pipelines.built(*pipelines_[i]), {}, dispatch.table, dispatch.groups, dispatch.flops};
      accesses.clear();
      uint32_t* word = &grid.push[kFirstAddressWord];
      for (const Address& address : dispatch.addresses) {
        const Range range = locate(address, launch);
        const uint64_t start = range.begin == 0 ? 0 : range.begin + address.offset_bytes;
        *word++ = static_cast<uint32_t>(start);
        *word++ = static_cast<uint32_t>(start >> 32);
        if (range.begin == 0) continue;
        // A kernel's dispatches write different parts of its result.
        const bool is_settled = address.space == Address::Space::kResult && std::exchange(has_written, true);
        accesses.push_back({range, address.writes, is_settled});
        grid.flops += kFlopsPerByte * static_cast<double>(range.end - range.begin);
      }
      std::ranges::copy(dispatch.push, reinterpret_cast<std::byte*>(word));
      for (grid.push[1] = 0; grid.push[1] < dispatch.rounds; ++grid.push[1]) context_->stream.dispatch(grid, accesses);
    }
  }

 private:
  // What a byte of memory traffic counts for, where the length of a submission is estimated.
  static constexpr double kFlopsPerByte = 32;

  void note_size(const Layout& layout) {
    largest_elements_ =
        std::max({largest_elements_, layout.span_bytes() / size_bytes(layout.dtype), layout.elements()});
  }

  Range locate(const Address& address, const Launch& launch) const {
    switch (address.space) {
      case Address::Space::kOperand: return Range::of(launch.operands[address.start], operand_bytes_[address.start]);
      case Address::Space::kResult: return Range::of(launch.result, result_bytes_);
      case Address::Space::kScratch:
        return Range::of(static_cast<std::byte*>(launch.scratch) + address.start, address.bytes);
      case Address::Space::kFault: return Range::of(context_->fault.address(), sizeof(IndexFault));
      default: return {};
    }
  }

  std::shared_ptr<Context> context_;
  Recipe recipe_;
  std::vector<std::shared_ptr<const Pipeline>> pipelines_;
  std::vector<int64_t> operand_bytes_;
  int64_t result_bytes_;
  int64_t largest_elements_ = 0;
};

class VulkanBackend final : public Backend {
 public:
  explicit VulkanBackend(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  std::string description() const override {
    const Adapter& adapter = context_->gpu.adapter;
    return fmt::format("{} (Vulkan, {})", adapter.name, describe_path(adapter.traits));
  }
  Capabilities capabilities() const override { return {.records = true, .max_grouped_linears = kMostGroupedLinears}; }
  std::unique_ptr<Arena> make_arena() override { return std::make_unique<VulkanArena>(context_); }

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    Recipe recipe{.traits = context_->gpu.adapter.traits, .name = std::string(name_of(spec.op))};
    std::visit([&](const auto& op) { plan_kernel(op, spec, recipe); }, spec.op);
    const auto lock = context_->lock();
    return std::make_unique<VulkanKernel>(context_, spec, std::move(recipe));
  }

  void submit(Queue /*queue*/, const std::function<void()>& work) override {
    const auto lock = context_->lock();
    work();
    context_->stream.flush();
  }
  std::unique_ptr<Recording> record(const std::function<void(Queue)>& work) override {
    return std::make_unique<VulkanRecording>(context_, context_->stream.record([&] { work({}); }));
  }

  void upload(Queue /*queue*/, std::span<const std::byte> from, void* to) override {
    const auto lock = context_->lock();
    context_->staging.upload(from, static_cast<std::byte*>(to));
  }
  void download(Queue /*queue*/, const void* from, std::span<std::byte> to) override {
    const auto lock = context_->lock();
    context_->staging.download(static_cast<const std::byte*>(from), to);
  }
  void synchronize(Queue /*queue*/) override {
    const auto lock = context_->lock();
    context_->synchronize();
  }

 private:
  std::shared_ptr<Context> context_;
};

void limit_adapter(std::string_view text, Adapter& adapter) {
  vulkan::force_limits(text, adapter.least_lanes, adapter.most_lanes, adapter.traits);
}

std::string_view limits_in_environment() {
  const char* text = std::getenv("HEADRACE_VULKAN_LIMITS");
  return text != nullptr ? text : "";
}

}  // namespace
}  // namespace vulkan

std::vector<DeviceInfo> describe_vulkan_adapters() {
  std::vector<DeviceInfo> devices;
  for (vulkan::Adapter& adapter : vulkan::list_adapters(vulkan::load_api())) {
    if (adapter.obstacle.empty()) vulkan::limit_adapter(vulkan::limits_in_environment(), adapter);
    devices.push_back({.name = fmt::format("vulkan:{}", devices.size()),
                       .hardware = adapter.name,
                       .driver = adapter.driver,
                       .kind = adapter.is_software()  ? "software"
                               : adapter.is_unified() ? "integrated"
                                                      : "discrete",
                       .path = describe_path(adapter.traits),
                       .pci_address = adapter.pci_address,
                       .obstacle = adapter.obstacle,
                       .vendor = adapter.vendor,
                       .memory_bytes = adapter.memory_bytes});
  }
  return devices;
}

std::shared_ptr<vulkan::Context> open_vulkan(int index, std::string_view limits, const vulkan::Api* api) {
  if (api == nullptr) api = &vulkan::load_api();
  std::vector<vulkan::Adapter> adapters = vulkan::list_adapters(*api);
  if (index >= std::ssize(adapters)) {
    throw DeviceError(
        fmt::format("There is no device vulkan:{}: the Vulkan drivers found {}. `headrace doctor` lists them.", index,
                    adapters.size()));
  }
  vulkan::Adapter& adapter = adapters[index];
  if (!adapter.obstacle.empty()) {
    throw DeviceError(
        fmt::format("Headrace cannot use {} through Vulkan: {}. Update its driver, or use device=\"cpu\".",
                    adapter.name, adapter.obstacle));
  }
  vulkan::limit_adapter(vulkan::limits_in_environment(), adapter);
  vulkan::limit_adapter(limits, adapter);
  return std::make_shared<vulkan::Context>(*api, std::move(adapter));
}

std::unique_ptr<Backend> make_vulkan_backend(std::shared_ptr<vulkan::Context> context) {
  return std::make_unique<vulkan::VulkanBackend>(std::move(context));
}

}  // namespace headrace
