#include "plan/absences.h"

#include <algorithm>
#include <numeric>

namespace headrace {
namespace {

// A kernel's own traffic over the link overlaps nothing, so it is worth this many times its bytes in copies.
constexpr int64_t kCostOfUseOnHost = 2;
// An item this much smaller than the capacity is not worth two copies, while larger ones can go.
constexpr int64_t kCapacityPerSmallItem = 1024;

bool reads_once(const Op& op) { return std::holds_alternative<Copy>(op) || std::holds_alternative<Elementwise>(op); }

int64_t bytes_shared_in_place(const Plan& plan, const Step& step) {
  const Buffer& result = plan.buffers[step.result.buffer];
  for (const auto& operand : step.operands) {
    if (!operand || operand->buffer == step.result.buffer) continue;
    const Buffer& buffer = plan.buffers[operand->buffer];
    if (result.in_arena() && buffer.in_arena() && buffer.offset_bytes == result.offset_bytes) return result.bytes;
  }
  return 0;
}

void add_load(std::vector<int64_t>& load, int64_t first_step, int64_t last_step, int64_t bytes) {
  for (int64_t step = first_step; step <= last_step; ++step) load[step] += bytes;
}

class Chooser {
 public:
  Chooser(const Items& items, int64_t capacity_bytes) : items_(items.items), capacity_bytes_(capacity_bytes) {
    result_.stays_on_host.resize(items_.size());
    do {
      start_afresh(items.shared_bytes);
      sweep();
      keep_what_fits();
    } while (leave_some_on_host());
    result_.peak_bytes = load_.empty() ? 0 : std::ranges::max(load_);
  }

  Absences finish() && { return std::move(result_); }

 private:
  void start_afresh(std::span<const int64_t> shared_bytes) {
    result_.absences.clear();
    load_.assign(shared_bytes.size() + 1, 0);
    for (size_t i = 0; i < items_.size(); ++i) {
      if (result_.stays_on_host[i]) continue;
      load_[items_[i].steps.front()] += items_[i].bytes;
      load_[items_[i].steps.back() + 1] -= items_[i].bytes;
    }
    std::partial_sum(load_.begin(), load_.end(), load_.begin());
    load_.pop_back();
    for (size_t step = 0; step < load_.size(); ++step) load_[step] -= shared_bytes[step];
  }

  void sweep() {
    std::vector<int64_t> back_at(items_.size());
    std::vector<size_t> alive;
    size_t born = 0;
    for (int64_t step = 0; step < std::ssize(load_); ++step) {
      for (; born < items_.size() && items_[born].steps.front() < step; ++born) {
        if (items_[born].can_leave && !result_.stays_on_host[born]) alive.push_back(born);
      }
      std::erase_if(alive, [&](size_t item) { return items_[item].steps.back() <= step; });
      if (load_[step] <= capacity_bytes_) continue;
      for (const Absence& absence : possible_absences(alive, back_at, step)) {
        if (load_[step] <= capacity_bytes_) break;
        add_load(load_, absence.after_step + 1, absence.before_step - 1, -items_[absence.item].bytes);
        back_at[absence.item] = absence.before_step;
        result_.absences.push_back(absence);
      }
    }
  }

  // The best first.
  std::vector<Absence> possible_absences(std::span<const size_t> alive, std::span<const int64_t> back_at,
                                         int64_t step) const {
    std::vector<Absence> found;
    for (const size_t item : alive) {
      const auto next = std::ranges::lower_bound(items_[item].steps, step);
      if (back_at[item] <= step && *next != step) found.push_back({item, *std::prev(next), *next});
    }
    const auto rank = [&](const Absence& absence) {
      return std::pair(items_[absence.item].bytes * kCapacityPerSmallItem >= capacity_bytes_, absence.before_step);
    };
    std::stable_sort(found.begin(), found.end(), [&](const auto& a, const auto& b) { return rank(a) > rank(b); });
    return found;
  }

  // A large item that leaves late often makes room enough for smaller ones that left before it.
  void keep_what_fits() {
    std::vector<Absence> needed;
    for (auto absence = result_.absences.rbegin(); absence != result_.absences.rend(); ++absence) {
      const int64_t bytes = items_[absence->item].bytes;
      const int64_t peak = *std::max_element(&load_[absence->after_step + 1], &load_[absence->before_step]);
      if (peak + bytes > capacity_bytes_) {
        needed.push_back(*absence);
      } else {
        add_load(load_, absence->after_step + 1, absence->before_step - 1, bytes);
      }
    }
    result_.absences = std::move(needed);
  }

  // Those that do not fit even while they are used, or whose copies cost more than using them there. The largest go
  // first, since that may spare the rest. False if there are none.
  bool leave_some_on_host() {
    std::vector<int64_t> copied_bytes(items_.size());
    for (const Absence& absence : result_.absences) copied_bytes[absence.item] += 2 * items_[absence.item].bytes;
    const auto is_over = [&](int64_t step) { return load_[step] > capacity_bytes_; };
    std::vector<size_t> wanting;
    int64_t largest_bytes = 0;
    for (size_t i = 0; i < items_.size(); ++i) {
      const Item& item = items_[i];
      if (!item.suits_host || result_.stays_on_host[i]) continue;
      if (copied_bytes[i] <= kCostOfUseOnHost * item.touched_bytes && std::ranges::none_of(item.steps, is_over))
        continue;
      wanting.push_back(i);
      largest_bytes = std::max(largest_bytes, item.bytes);
    }
    for (const size_t i : wanting) result_.stays_on_host[i] = 2 * items_[i].bytes > largest_bytes;
    return !wanting.empty();
  }

  const std::vector<Item>& items_;
  int64_t capacity_bytes_;
  std::vector<int64_t> load_;  // The bytes on the device at each step.
  Absences result_;
};

}  // namespace

Items::Items(const Plan& plan, std::span<const WeightBlock> blocks) {
  struct Seen {
    Item item;
    bool in_strips = false, reread = false, only_looked_up = true;
  };
  std::vector<Seen> seen(plan.buffers.size() + blocks.size());
  std::vector<Seen*> seen_of(plan.buffers.size());
  for (BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
    const Buffer& buffer = plan.buffers[id];
    if (!buffer.in_arena()) continue;
    seen[id].item = {.buffer = id, .bytes = round_up(buffer.bytes, kBufferAlignmentBytes)};
    if (buffer.kind == Buffer::Kind::kNumbers) {
      seen[id].item.steps = {0};
      seen[id].item.can_leave = false;
    }
    seen_of[id] = &seen[id];
  }
  for (size_t i = 0; i < blocks.size(); ++i) {
    Seen& block = seen[plan.buffers.size() + i];
    block.item = {.block = &blocks[i], .bytes = round_up(copy_of_block(plan, blocks[i]).bytes, kBufferAlignmentBytes)};
    for (const WeightBlock::Member& member : blocks[i].members) seen_of[member.buffer] = &block;
  }
  for (int64_t now = 0; now < std::ssize(plan.steps); ++now) {
    const Step& step = plan.steps[now];
    const auto touch = [&](const View& view, bool is_table) {
      Seen* const one = seen_of[view.buffer];
      if (one == nullptr) return;
      if (one->item.steps.empty() || one->item.steps.back() != now) one->item.steps.push_back(now);
      const int64_t bytes = std::min(view.layout.type().bytes(), view.layout.span_bytes());
      const bool is_strip = 4 * bytes <= 3 * plan.buffers[view.buffer].bytes;
      one->item.touched_bytes += bytes;
      one->in_strips |= is_strip;
      one->reread |= !is_strip && !reads_once(step.op);
      one->only_looked_up &= is_table;
    };
    for (size_t i = 0; i < step.operands.size(); ++i) {
      if (step.operands[i]) touch(*step.operands[i], std::holds_alternative<Gather>(step.op) && i == Gather::kTable);
    }
    touch(step.result, false);
    if (step.scratch != kNoBuffer) seen[step.scratch].item.steps = {now};
    shared_bytes.push_back(bytes_shared_in_place(plan, step));
  }
  for (Seen& one : seen) {
    if (one.item.steps.empty() || (one.item.block != nullptr && one.only_looked_up)) continue;
    one.item.suits_host = one.item.block == nullptr && one.item.can_leave && one.in_strips && !one.reread;
    items.push_back(std::move(one.item));
  }
  std::stable_sort(items.begin(), items.end(), [](const Item& a, const Item& b) { return a.steps[0] < b.steps[0]; });
}

Absences choose_absences(const Items& items, int64_t capacity_bytes) { return Chooser(items, capacity_bytes).finish(); }

}  // namespace headrace
