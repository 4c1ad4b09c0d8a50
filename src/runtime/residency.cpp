#include "runtime/residency.h"

#include <algorithm>

#include "plan/offload.h"
#include "runtime/bounded_pager.h"

namespace headrace {
namespace {

// Free memory wavers, and a new plan must be recorded again, so one is made only for this much more room.
constexpr double kWorthwhileGrowth = 1.05;
// Another split takes longer still to find.
constexpr double kGrowthWorthASplit = 1.25;

}  // namespace

Residency::Residency(std::shared_ptr<Tenant> tenant, Plan plan, OnHost on_host)
    : tenant_(std::move(tenant)), plan_(std::move(plan)) {
  if (on_host == OnHost::kActivationsToo) host_arena_ = tenant_->budget->host_arena();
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
    if (!block || (block->place == Place::kDevice && !tenant_->budget->device()->pager()->moves_pages())) continue;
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

Needs Residency::needs_among(const Blocks& blocks) const {
  Needs needs{.arena_bytes = streamed_->plan.arena_bytes, .host_bytes = streamed_->plan.host_bytes};
  for (const size_t index : streamed_->resident_blocks) needs.resident.push_back(blocks[index]);
  return needs;
}

void Residency::plan_again(int64_t room_bytes) {
  const Budget& budget = *tenant_->budget;
  const bool blocks_move = layout_.empty() || budget.device()->pager()->moves_pages();
  StreamedPlan streamed = plan_streaming(plan_, layout_, room_bytes, blocks_move);
  if (streamed.device_bytes > room_bytes && host_arena_) {
    StreamedPlan offloaded = plan_offload(plan_, layout_, room_bytes);
    if (offloaded.device_bytes < streamed.device_bytes) streamed = std::move(offloaded);
  }
  if (!streamed.plan.fetches.empty() || streamed.plan.host_bytes > 0) check_plan(streamed.plan);
  streamed_ = std::make_shared<StreamedPlan>(std::move(streamed));
  planned_room_bytes_ = room_bytes;
  least_room_bytes_ = std::min<int64_t>(least_room_bytes_, room_bytes);
  was_short_of_memory_ = was_short_of_memory_ || budget.is_short_of_memory();
}

const StreamedPlan& Residency::plan_for(std::span<const void* const> inputs, int64_t room_bytes) {
  locate(inputs);
  plan_again(room_bytes);
  return *streamed_;
}

void Residency::settle(std::span<const void* const> inputs) {
  Budget& budget = *tenant_->budget;
  const Blocks blocks = locate(inputs);
  if (!streamed_ || !budget.is_ready(needs_among(blocks), argument_bytes_)) {
    const int64_t room_bytes = within_one_buffer(budget.device()->pager(), budget.room_bytes(argument_bytes_));
    const bool has_grown =
        static_cast<double>(room_bytes) > kWorthwhileGrowth * static_cast<double>(planned_room_bytes_);
    // Memory that others have taken is for the caller to deal with, who can empty caches or choose another split.
    const bool has_shrunk = streamed_ && streamed_->device_bytes > room_bytes && !budget.is_short_of_memory();
    if (!streamed_ || has_shrunk || (streamed_->streamed_bytes > 0 && has_grown)) {
      plan_again(room_bytes);
    }
    if (streamed_->device_bytes > room_bytes) budget.refuse(streamed_->device_bytes, argument_bytes_);
    budget.make_room(*tenant_, needs_among(blocks), room_bytes);
  }
  budget.note_use(blocks);
  held_bytes_ = budget.usage().device_bytes + streamed_->plan.arena_bytes;
}

bool Residency::has_much_more_room() const {
  if (!was_short_of_memory_) return false;
  const Budget& budget = *tenant_->budget;
  return static_cast<double>(within_one_buffer(budget.device()->pager(), budget.room_bytes(argument_bytes_))) >
         kGrowthWorthASplit * static_cast<double>(least_room_bytes_);
}

}  // namespace headrace
