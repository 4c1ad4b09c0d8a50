#include "runtime/budget.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "core/error.h"
#include "runtime/bounded_pager.h"

namespace headrace {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
// Blocks are small next to the budget, so that it is used well, and large enough for a copy to reach the link's rate.
constexpr int64_t kBlocksInBudget = 128;
constexpr int64_t kLargestUsualBlockBytes = 64 * kMebibyte;
constexpr int64_t kUsualBlocksInStep = 6;
constexpr int64_t kBlockBytesPerWastedByte = 64;
// A smaller model would lose more to padding than it could gain by moving. So many pages of its working memory come
// before what else a budget covers, or a budget of a few pages would leave it none.
constexpr int64_t kLeastPagesInModel = 8;
// Biases and norms are kept apart, or one between two large weights would take a page to itself.
constexpr int64_t kSmallWeightsInPage = 16;
// A part of the budget is left for recordings, and for the tensors that the host makes between calls.
constexpr int64_t kBudgetBytesPerReservedByte = 64;
constexpr int64_t kLargestReserveBytes = 128 * kMebibyte;
// With no limit nobody has allowed for those, or for kernels' code, so more is left.
constexpr int64_t kFreeBytesPerReservedByte = 8;
constexpr int64_t kLargestFreeReserveBytes = 256 * kMebibyte;
// Blocks that can never leave the device must not take the room that the others are streamed through.
constexpr int64_t kRoomPerLeastArenaByte = 4;
constexpr int64_t kHostMarginBytes = 512 * kMebibyte;

std::string in_mebibytes(int64_t bytes) {
  if (bytes < kMebibyte / 100) return fmt::format("{} bytes", bytes);
  return fmt::format("{:.2f} MiB", static_cast<double>(bytes) / static_cast<double>(kMebibyte));
}

// Rounded up, so that it is enough when typed back.
std::string at_least_in_mebibytes(int64_t bytes) {
  return fmt::format("{:.2f} MiB", std::ceil(100 * static_cast<double>(bytes) / static_cast<double>(kMebibyte)) / 100);
}

int64_t reserve_bytes(int64_t limit_bytes) {
  return std::min(limit_bytes / kBudgetBytesPerReservedByte, kLargestReserveBytes);
}

int64_t usual_block_bytes(int64_t limit_bytes, int64_t page_bytes) {
  return std::max(page_bytes, std::min(limit_bytes / kBlocksInBudget, kLargestUsualBlockBytes));
}

int64_t total_bytes(const Blocks& blocks) {
  return std::transform_reduce(blocks.begin(), blocks.end(), int64_t{0}, std::plus(),
                               [](const auto& block) { return block->bytes; });
}

}  // namespace

void Block::move_to(Place new_place) {
  if (place == new_place) return;
  pages->move_to(new_place);
  place = new_place;
  has_host_memory = true;
}

int64_t spare_host_bytes(const Pager& pager, int64_t freed_bytes) {
  return std::max<int64_t>(0, pager.free_bytes(Place::kHost) + freed_bytes - kHostMarginBytes);
}

std::shared_ptr<Tenant> Budget::add_tenant() {
  const std::scoped_lock lock(device_->mutex_);
  std::erase_if(device_->budgets_, [&](const auto& budget) { return budget.expired() || budget.lock().get() == this; });
  device_->budgets_.push_back(weak_from_this());
  std::erase_if(tenants_, [](const auto& tenant) { return tenant.expired(); });
  auto tenant = std::make_shared<Tenant>();
  tenant->budget = shared_from_this();
  tenants_.push_back(tenant);
  return tenant;
}

std::vector<BlockLayout> Budget::lay_out(std::span<const int64_t> weight_bytes) const {
  const Pager* pager = device_->pager();
  if (pager == nullptr) return {};
  const int64_t page_bytes = pager->page_bytes();
  const int64_t model_bytes = std::reduce(weight_bytes.begin(), weight_bytes.end());
  if (model_bytes < kLeastPagesInModel * page_bytes) return {};
  const int64_t usual_bytes =
      usual_block_bytes(limit_bytes_ == kNoLimit ? room_bytes(0) + model_bytes : limit_bytes_, page_bytes);
  const auto ends_before = [&](int64_t filled, int64_t next) {
    const bool fills_its_pages = (round_up(filled, page_bytes) - filled) * kBlockBytesPerWastedByte <= filled;
    return filled + next > 2 * usual_bytes || (2 * filled >= usual_bytes && fills_its_pages);
  };
  std::vector<BlockLayout> layouts;
  for (const bool small : {true, false}) {
    const size_t earlier_count = layouts.size();
    for (size_t i = 0; i < weight_bytes.size(); ++i) {
      if (small != (weight_bytes[i] * kSmallWeightsInPage <= page_bytes)) continue;
      if (layouts.size() == earlier_count || ends_before(layouts.back().bytes, weight_bytes[i])) layouts.emplace_back();
      BlockLayout& layout = layouts.back();
      layout.weights.push_back(i);
      layout.offsets_bytes.push_back(layout.bytes);
      layout.bytes += round_up(weight_bytes[i], kBufferAlignmentBytes);
    }
  }
  for (BlockLayout& layout : layouts) layout.bytes = round_up(layout.bytes, page_bytes);
  return layouts;
}

void Budget::require_space(int64_t bytes, int64_t freed_host_bytes) const {
  const std::scoped_lock lock(device_->mutex_);
  require_host(bytes - std::max<int64_t>(0, room_bytes(0) - total_bytes(movable_blocks())), freed_host_bytes);
}

std::shared_ptr<Block> Budget::allocate(const Tenant& tenant, int64_t bytes) {
  const std::scoped_lock lock(device_->mutex_);
  std::erase_if(blocks_, [](const auto& entry) { return entry.second.expired(); });
  Pager& pager = *device_->pager();
  // A block that cannot move later must not lose its place to an arena that the next run can make again.
  if (!pager.moves_pages() && !device_->running_) device_->arena_->resize(0);
  int64_t held_bytes = total_bytes(movable_blocks()) + device_->arena_->size_bytes();
  if (!pager.moves_pages()) held_bytes += (room_bytes(0) + fixed_bytes() - loose_bytes()) / kRoomPerLeastArenaByte;
  std::unique_ptr<Pages> pages;
  try {
    if (!tenant.allocates_on_host && held_bytes + bytes + pager.page_bytes() <= room_bytes(0)) {
      pages = pager.allocate(bytes, Place::kDevice);
    }
  } catch (const OutOfMemoryError&) {
    // Another program was quicker, or the weights that are moving in have filled the card.
  }
  const Place place = pages ? Place::kDevice : Place::kHost;
  if (!pages) {
    require_host(bytes);
    pages = pager.allocate(bytes, place);
  }
  auto block = std::make_shared<Block>(Block{std::move(pages), bytes, place, place == Place::kHost, &tenant});
  blocks_[block->pages->address()] = block;
  return block;
}

std::shared_ptr<Block> Budget::find(const void* address) const {
  const std::scoped_lock lock(device_->mutex_);
  const auto* byte = static_cast<const std::byte*>(address);
  auto entry = blocks_.upper_bound(byte);
  if (entry == blocks_.begin()) return nullptr;
  --entry;
  std::shared_ptr<Block> block = entry->second.lock();
  return block && std::less()(byte, entry->first + block->bytes) ? block : nullptr;
}

Blocks Budget::living_blocks() const {
  Blocks living;
  for (const auto& entry : blocks_) {
    if (auto block = entry.second.lock()) living.push_back(std::move(block));
  }
  return living;
}

Blocks Budget::movable_blocks() const {
  const std::scoped_lock lock(device_->mutex_);
  Blocks blocks = living_blocks();
  std::erase_if(blocks,
                [&](const auto& block) { return block->place == Place::kHost || !device_->pager()->moves_pages(); });
  return blocks;
}

int64_t Budget::others_bytes(const Tenant& tenant) const {
  const std::scoped_lock lock(device_->mutex_);
  Blocks blocks = living_blocks();
  std::erase_if(blocks,
                [&](const auto& block) { return block->tenant == &tenant || !device_->pager()->moves_pages(); });
  return total_bytes(blocks);
}

int64_t Budget::fixed_bytes() const {
  return blocks_.empty() || device_->pager()->moves_pages() ? loose_bytes() : usage().device_bytes;
}

int64_t Budget::loose_bytes() const {
  int64_t bytes = 0;
  for (const auto& reference : tenants_) {
    if (const auto tenant = reference.lock()) bytes += tenant->fixed_bytes + tenant->waiting_bytes;
  }
  return bytes;
}

WeightUsage Budget::usage(const Tenant* tenant) const {
  const std::scoped_lock lock(device_->mutex_);
  WeightUsage usage{.device_bytes = tenant != nullptr ? tenant->fixed_bytes.load() : loose_bytes()};
  for (const auto& block : living_blocks()) {
    if (tenant != nullptr && block->tenant != tenant) continue;
    (block->place == Place::kDevice ? usage.device_bytes : usage.host_bytes) += block->bytes;
    usage.pinned_bytes += block->has_host_memory ? block->bytes : 0;
  }
  return usage;
}

// The arena's last page counts whole.
int64_t Budget::allowed_bytes(int64_t limit_bytes, int64_t argument_bytes) const {
  const int64_t left_bytes = limit_bytes - fixed_bytes();
  const Pager* pager = device_->pager();
  if (pager == nullptr) return left_bytes;
  const int64_t bytes = left_bytes - argument_bytes - reserve_bytes(limit_bytes) - pager->page_bytes();
  if (!blocks_.empty()) return bytes;
  return std::max(bytes, std::min(left_bytes, kLeastPagesInModel * pager->page_bytes()));
}

int64_t Budget::least_limit_bytes(int64_t needed_bytes, int64_t argument_bytes) const {
  int64_t limit_bytes = limit_bytes_;
  if (const Pager* pager = device_->pager(); pager && needed_bytes > kLeastPagesInModel * pager->page_bytes()) {
    limit_bytes = std::max(limit_bytes, needed_bytes + argument_bytes + fixed_bytes() + pager->page_bytes());
  }
  while (allowed_bytes(limit_bytes, argument_bytes) < needed_bytes) {
    limit_bytes += needed_bytes - allowed_bytes(limit_bytes, argument_bytes);
  }
  return limit_bytes;
}

int64_t Budget::possible_bytes() const {
  const Pager* pager = device_->pager();
  const int64_t bytes = total_bytes(movable_blocks()) + device_->arena_->size_bytes() + device_->free_bytes();
  const int64_t left_bytes = limit_bytes_ == kNoLimit || pager == nullptr
                                 ? std::min(bytes / kFreeBytesPerReservedByte, kLargestFreeReserveBytes)
                                 : reserve_bytes(bytes);
  if (pager == nullptr) return bytes - left_bytes;
  return bytes - std::max(left_bytes, pager->withheld_bytes()) - pager->page_bytes();
}

int64_t Budget::room_bytes(int64_t argument_bytes) const {
  const std::scoped_lock lock(device_->mutex_);
  // On the CPU, results take their memory only as they are written.
  const int64_t unseen_bytes = device_->pager() == nullptr ? argument_bytes : 0;
  return std::min(allowed_bytes(limit_bytes_, argument_bytes), possible_bytes() - unseen_bytes);
}

bool Budget::is_short_of_memory() const {
  const std::scoped_lock lock(device_->mutex_);
  return possible_bytes() < allowed_bytes(limit_bytes_, 0);
}

bool Budget::is_ready(const Needs& needs, int64_t argument_bytes) const {
  const std::scoped_lock lock(device_->mutex_);
  const int64_t present_bytes = device_->arena_->size_bytes();
  const int64_t rounding_bytes = device_->pager() == nullptr ? 0 : device_->pager()->page_bytes();
  return std::ranges::all_of(needs.resident, [](const auto& block) { return block->place == Place::kDevice; }) &&
         needs.arena_bytes <= present_bytes && needs.host_bytes <= host_arena_bytes() &&
         total_bytes(movable_blocks()) + std::max(needs.arena_bytes, present_bytes - rounding_bytes) <=
             allowed_bytes(limit_bytes_, argument_bytes);
}

Blocks Budget::leaving_blocks(const Tenant& tenant, const Needs& needs, int64_t room_bytes) const {
  const auto& [resident, arena_bytes, host_bytes] = needs;
  const std::set<std::shared_ptr<Block>> needed(resident.begin(), resident.end());
  Blocks others = movable_blocks();
  std::erase_if(others, [&](const auto& block) { return needed.contains(block); });
  // A model that runs as several plans goes round them, so of its own blocks the last used is the last needed again.
  const auto rank = [&](const auto& block) {
    return block->tenant == &tenant ? std::pair(1, -block->last_use) : std::pair(0, block->last_use);
  };
  std::stable_sort(others.begin(), others.end(), [&](const auto& a, const auto& b) { return rank(a) < rank(b); });

  const int64_t spare_bytes = room_bytes - total_bytes(resident) - total_bytes(others);
  size_t leaving = 0;
  int64_t new_host_bytes = 0;
  for (int64_t freed = 0; spare_bytes + freed < arena_bytes; ++leaving) {
    freed += others.at(leaving)->bytes;
    new_host_bytes += others[leaving]->has_host_memory ? 0 : others[leaving]->bytes;
  }
  require_host(new_host_bytes + std::max<int64_t>(0, host_bytes - host_arena_bytes()));
  others.resize(leaving);
  return others;
}

void Budget::require_room(const Tenant& tenant, const Needs& needs, int64_t room_bytes) const {
  const std::scoped_lock lock(device_->mutex_);
  leaving_blocks(tenant, needs, room_bytes);
}

void Budget::make_room(const Tenant& tenant, const Needs& needs, int64_t room_bytes) {
  const std::scoped_lock lock(device_->mutex_);
  const auto& [resident, arena_bytes, host_bytes] = needs;
  const Blocks leaving = leaving_blocks(tenant, needs, room_bytes);
  int64_t spare_bytes = room_bytes - total_bytes(movable_blocks());
  for (const auto& block : resident) spare_bytes -= block->place == Place::kHost ? block->bytes : 0;
  Arena& arena = *device_->arena_;
  if (arena.size_bytes() > std::max(spare_bytes, arena_bytes)) arena.resize(arena_bytes);
  for (const auto& block : leaving) block->move_to(Place::kHost);
  for (const auto& block : resident) block->move_to(Place::kDevice);
  if (host_bytes <= host_arena_bytes()) return;
  HostArena& host = *host_arena_.lock();
  const int64_t rounded_bytes = round_up(host_bytes, device_->pager()->page_bytes());
  host = {};
  host = {device_->pager()->allocate(rounded_bytes, Place::kHost), rounded_bytes};
}

std::shared_ptr<HostArena> Budget::host_arena() {
  const std::scoped_lock lock(device_->mutex_);
  std::shared_ptr<HostArena> arena = host_arena_.lock();
  if (!arena) host_arena_ = arena = std::make_shared<HostArena>();
  return arena;
}

int64_t Budget::host_arena_bytes() const {
  const std::scoped_lock lock(device_->mutex_);
  const std::shared_ptr<HostArena> arena = host_arena_.lock();
  return arena ? arena->bytes : 0;
}

bool Budget::drop_idle_host_memory() {
  const std::scoped_lock lock(device_->mutex_);
  bool freed = host_arena_bytes() > 0;
  if (const auto arena = host_arena_.lock()) *arena = {};
  for (const auto& block : movable_blocks()) {
    if (!std::exchange(block->has_host_memory, false)) continue;
    block->pages->drop_host_memory();
    freed = true;
  }
  return freed;
}

void Budget::note_use(const Blocks& blocks) {
  const std::scoped_lock lock(device_->mutex_);
  ++device_->clock_;
  for (const auto& block : blocks) block->last_use = device_->clock_;
}

void Budget::require_host(int64_t bytes, int64_t freed_bytes) const {
  if (bytes <= 0) return;
  const int64_t free_bytes = spare_host_bytes(*device_->pager(), freed_bytes);
  if (bytes <= free_bytes) return;
  throw OutOfMemoryError(fmt::format(
      "{} more must wait in host memory, but only {} can be spared there. Free at least {} MiB of host memory, or {}.",
      in_mebibytes(bytes), in_mebibytes(free_bytes), ceil_div(bytes - free_bytes, kMebibyte),
      is_short_of_memory() ? "that much of the GPU's"
                           : "give the GPU that much more than its memory_budget of " + in_mebibytes(limit_bytes_)));
}

void Budget::refuse(int64_t needed_bytes, int64_t argument_bytes) const {
  const std::scoped_lock lock(device_->mutex_);
  int64_t least_bytes = least_limit_bytes(needed_bytes, argument_bytes);
  if (least_bytes > limit_bytes_) {
    // A larger budget makes larger blocks, and a step needs each of its blocks whole.
    const int64_t page_bytes = blocks_.empty() ? least_bytes : device_->pager()->page_bytes();
    const int64_t block_bytes = usual_block_bytes(least_bytes, page_bytes);
    if (block_bytes > usual_block_bytes(limit_bytes_, page_bytes)) least_bytes += kUsualBlocksInStep * block_bytes;
    throw OutOfMemoryError(fmt::format(
        "This call needs at least {} ({} bytes), but memory_budget is {}. Raise the budget, or use a smaller size or "
        "batch.",
        at_least_in_mebibytes(least_bytes), least_bytes, in_mebibytes(limit_bytes_)));
  }
  if (const int64_t largest_bytes = within_one_buffer(device_->pager(), needed_bytes); largest_bytes < needed_bytes) {
    throw OutOfMemoryError(fmt::format(
        "This call needs one buffer of {} at its smallest split, but the GPU's driver allows at most {}. Use a smaller "
        "size or batch.",
        in_mebibytes(needed_bytes), in_mebibytes(largest_bytes)));
  }
  throw OutOfMemoryError(
      fmt::format("This call needs at least {} at its smallest split{}, but beside {} for its inputs and results only "
                  "{} of {} can be had. Free some of it, or use a smaller size or batch.",
                  at_least_in_mebibytes(needed_bytes), limit_bytes_ == kNoLimit ? "" : ", which memory_budget allows",
                  in_mebibytes(argument_bytes), in_mebibytes(std::max<int64_t>(0, room_bytes(argument_bytes))),
                  device_->pager() != nullptr ? "the GPU's memory" : "the machine's memory"));
}

}  // namespace headrace
