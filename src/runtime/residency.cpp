#include "runtime/residency.h"

#include <algorithm>

namespace headrace {
namespace {

// Free memory wavers, and a new plan must be recorded again, so one is made only for this much more room.
constexpr double kWorthwhileGrowth = 1.05;

}  // namespace

Residency::Residency(std::shared_ptr<Tenant> tenant, Plan plan) : tenant_(std::move(tenant)), plan_(std::move(plan)) {
  for (const Buffer& buffer : plan_.buffers) argument_bytes_ += buffer.moves_between_calls() ? buffer.bytes : 0;
}

Blocks Residency::locate(std::span<const void* const> inputs) {
  std::vector<const void*> addresses;
  for (const Buffer& buffer : plan_.buffers) {
    addresses.push_back(buffer.kind == Buffer::Kind::kWeight ? inputs[buffer.index] : nullptr);
  }
  Blocks blocks;
  for (const auto& reference : blocks_) blocks.push_back(reference.lock());
  if (addresses == weight_addresses_ && std::ranges::count(blocks, nullptr) == 0) return blocks;

  blocks.clear();
  layout_.clear();
  for (BufferId buffer = 0; buffer < std::ssize(addresses); ++buffer) {
    const std::shared_ptr<Block> block = addresses[buffer] ? tenant_->budget->find(addresses[buffer]) : nullptr;
    if (!block) continue;
    const auto index = std::ranges::find(blocks, block) - blocks.begin();
    if (index == std::ssize(blocks)) {
      blocks.push_back(block);
      layout_.push_back({block->bytes});
    }
    const int64_t offset_bytes = static_cast<const std::byte*>(addresses[buffer]) - block->pages->address();
    layout_[index].members.push_back({buffer, offset_bytes});
  }
  weight_addresses_ = std::move(addresses);
  blocks_.assign(blocks.begin(), blocks.end());
  streamed_.reset();
  return blocks;
}

Blocks Residency::resident_among(const Blocks& blocks) const {
  Blocks resident;
  for (const size_t index : streamed_->resident_blocks) resident.push_back(blocks[index]);
  return resident;
}

void Residency::settle(std::span<const void* const> inputs) {
  Budget& budget = *tenant_->budget;
  const Blocks blocks = locate(inputs);
  if (!streamed_ || !budget.is_ready(resident_among(blocks), streamed_->plan.arena_bytes, argument_bytes_)) {
    const int64_t room_bytes = budget.room_bytes(argument_bytes_);
    const bool has_grown =
        static_cast<double>(room_bytes) > kWorthwhileGrowth * static_cast<double>(planned_room_bytes_);
    if (!streamed_ || streamed_->device_bytes > room_bytes || (streamed_->streamed_bytes > 0 && has_grown)) {
      auto streamed = std::make_shared<StreamedPlan>(plan_streaming(plan_, layout_, room_bytes));
      if (streamed->device_bytes > room_bytes) budget.refuse(streamed->device_bytes, argument_bytes_);
      check_plan(streamed->plan);
      streamed_ = std::move(streamed);
      planned_room_bytes_ = room_bytes;
    }
    budget.make_room(*tenant_, resident_among(blocks), streamed_->plan.arena_bytes, room_bytes);
  }
  budget.note_use(blocks);
  held_bytes_ = budget.usage().device_bytes + streamed_->plan.arena_bytes;
}

}  // namespace headrace
