#include "plan/streaming.h"

#include <algorithm>
#include <limits>

#include "plan/step_times.h"

namespace headrace {
namespace {

// A block that is held while more than this many others come and go saves little by being streamed.
constexpr int64_t kMostBlocksOutlived = 8;
// How far the link is taken to get ahead of the kernels, in blocks.
constexpr int64_t kLeadBlocks = 3;
constexpr int kBisections = 40;

struct BlockUse {
  size_t block = 0;
  int64_t bytes = 0;
  int64_t first_step = std::numeric_limits<int64_t>::max();
  int64_t last_step = -1;
  int64_t blocks_outlived = 0;
  // Only a few rows are read, which is quicker where they lie than after a copy of them all.
  bool only_looked_up = true;
};

// In the order of first use.
std::vector<BlockUse> find_uses(const Plan& plan, std::span<const WeightBlock> blocks) {
  std::vector<BlockUse> uses(blocks.size());
  std::vector<BlockUse*> use_of(plan.buffers.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    uses[i] = {.block = i, .bytes = blocks[i].bytes};
    for (const WeightBlock::Member& member : blocks[i].members) use_of[member.buffer] = &uses[i];
  }
  for (int64_t now = 0; now < std::ssize(plan.steps); ++now) {
    const Step& step = plan.steps[now];
    for (size_t i = 0; i < step.operands.size(); ++i) {
      BlockUse* use = step.operands[i] ? use_of[step.operands[i]->buffer] : nullptr;
      if (use == nullptr) continue;
      use->first_step = std::min(use->first_step, now);
      use->last_step = now;
      use->only_looked_up &= std::holds_alternative<Gather>(step.op) && i == Gather::kTable;
    }
  }
  std::stable_sort(uses.begin(), uses.end(), [](const auto& a, const auto& b) { return a.first_step < b.first_step; });
  for (auto use = uses.begin(); use != uses.end(); ++use) {
    use->blocks_outlived = std::ranges::upper_bound(uses, use->last_step, {}, &BlockUse::first_step) - use - 1;
  }
  return uses;
}

class StreamPlanner {
 public:
  StreamPlanner(const Plan& plan, std::span<const WeightBlock> blocks, bool blocks_move)
      : plan_(plan), blocks_(blocks), uses_(find_uses(plan, blocks)), start_times_(estimate_start_times(plan)) {
    for (const BlockUse& use : uses_) {
      weight_bytes_ += use.bytes;
      if (!use.only_looked_up) largest_bytes_ = std::max(largest_bytes_, use.bytes);
    }
    least_host_bytes_ = blocks_move ? 0 : weight_bytes_;
  }

  // A larger arena lets copies start earlier, but leaves more to be copied.
  StreamedPlan quickest(int64_t room_bytes) const {
    StreamedPlan best = fit(room_bytes, 0);
    if (best.device_bytes > room_bytes) return smallest(std::move(best));
    if (best.plan.fetches.empty()) return best;
    for (const int64_t extra_half_blocks : {2, 3, 4, 8}) {
      StreamedPlan other = fit(room_bytes, extra_half_blocks * largest_bytes_ / 2);
      if (other.device_bytes <= room_bytes &&
          estimate_seconds(other.plan, start_times_) < estimate_seconds(best.plan, start_times_)) {
        best = std::move(other);
      }
    }
    return best;
  }

 private:
  // Which of `uses_` stay on the host.
  struct Choice {
    std::vector<bool> on_host;
    int64_t bytes = 0;
  };

  StreamedPlan fit(int64_t room_bytes, int64_t extra_arena_bytes) const {
    int64_t host_bytes =
        std::max(least_host_bytes_, plan_.arena_bytes + extra_arena_bytes + weight_bytes_ - room_bytes);
    while (true) {
      const Choice choice = choose(host_bytes);
      StreamedPlan streamed = build(choice, extra_arena_bytes);
      if (streamed.device_bytes <= room_bytes || choice.bytes == weight_bytes_) return streamed;
      host_bytes = choice.bytes + streamed.device_bytes - room_bytes;
    }
  }

  // A block may pack worse in the arena than it lies outside, so streaming them all is not always the least.
  StreamedPlan smallest(StreamedPlan best) const {
    while (true) {
      StreamedPlan other = fit(best.device_bytes - 1, 0);
      if (other.device_bytes >= best.device_bytes) return best;
      best = std::move(other);
    }
  }

  void leave_on_host(Choice& choice, size_t use) const {
    choice.on_host[use] = true;
    choice.bytes += uses_[use].bytes;
  }

  // Spreads the copies evenly over the run: those that the slowest link that would do could deliver in time.
  Choice choose(int64_t host_bytes) const {
    Choice tables{std::vector<bool>(uses_.size())};
    for (size_t i = 0; i < uses_.size() && tables.bytes < host_bytes; ++i) {
      if (uses_[i].only_looked_up) leave_on_host(tables, i);
    }
    if (tables.bytes >= host_bytes) return tables;
    double slow = 0;
    double fast = 1e3 * static_cast<double>(weight_bytes_) / start_times_.back();
    for (int i = 0; i < kBisections; ++i) {
      const double rate = (slow + fast) / 2;
      (deliverable(tables, rate).bytes < host_bytes ? slow : fast) = rate;
    }
    Choice choice = deliverable(tables, fast);
    while (choice.bytes < std::min(host_bytes, weight_bytes_)) leave_on_host(choice, briefest_resident(choice));
    return choice;
  }

  Choice deliverable(Choice choice, double bytes_per_second) const {
    double credit_bytes = 0;
    double then = 0;
    for (size_t i = 0; i < uses_.size(); ++i) {
      const BlockUse& use = uses_[i];
      if (use.only_looked_up || use.blocks_outlived > kMostBlocksOutlived) continue;
      const double now = start_times_[use.first_step];
      credit_bytes =
          std::min(credit_bytes + (now - then) * bytes_per_second, static_cast<double>(kLeadBlocks * largest_bytes_));
      then = now;
      if (credit_bytes < static_cast<double>(use.bytes)) continue;
      credit_bytes -= static_cast<double>(use.bytes);
      leave_on_host(choice, i);
    }
    return choice;
  }

  size_t briefest_resident(const Choice& choice) const {
    size_t best = uses_.size();
    for (size_t i = 0; i < uses_.size(); ++i) {
      if (choice.on_host[i]) continue;
      if (best == uses_.size() || uses_[i].blocks_outlived < uses_[best].blocks_outlived) best = i;
    }
    return best;
  }

  StreamedPlan build(const Choice& choice, int64_t extra_arena_bytes) const {
    StreamedPlan streamed{.plan = plan_};
    Plan& plan = streamed.plan;
    std::vector<WeightBlock::Member> copy_of(plan.buffers.size());
    for (size_t i = 0; i < uses_.size(); ++i) {
      if (!choice.on_host[i]) {
        streamed.resident_blocks.push_back(uses_[i].block);
      } else if (!uses_[i].only_looked_up) {
        add_fetch(plan, uses_[i], copy_of);
        streamed.streamed_bytes += plan.buffers.back().bytes;
      }
    }
    for (Step& step : plan.steps) {
      for (std::optional<View>& view : step.operands) {
        if (!view || copy_of[view->buffer].buffer == kNoBuffer) continue;
        view->offset_bytes += copy_of[view->buffer].offset_bytes;
        view->buffer = copy_of[view->buffer].buffer;
      }
    }
    schedule_fetches(plan, plan.arena_bytes + extra_arena_bytes);
    streamed.device_bytes = plan.arena_bytes + weight_bytes_ - choice.bytes;
    return streamed;
  }

  void add_fetch(Plan& plan, const BlockUse& use, std::vector<WeightBlock::Member>& copy_of) const {
    const BlockCopy copy = copy_of_block(plan, blocks_[use.block]);
    const auto target = static_cast<BufferId>(plan.buffers.size());
    for (const WeightBlock::Member& member : blocks_[use.block].members) {
      copy_of[member.buffer] = {target, member.offset_bytes - copy.begin_bytes};
    }
    plan.buffers.push_back({Buffer::Kind::kFetched, copy.bytes});
    plan.fetches.push_back({copy.source, copy.source_offset_bytes, target, use.first_step, use.first_step});
  }

  const Plan& plan_;
  std::span<const WeightBlock> blocks_;
  std::vector<BlockUse> uses_;
  std::vector<double> start_times_;
  int64_t weight_bytes_ = 0;
  int64_t largest_bytes_ = 0;
  int64_t least_host_bytes_ = 0;
};

}  // namespace

BlockCopy copy_of_block(const Plan& plan, const WeightBlock& block) {
  const WeightBlock::Member first = std::ranges::min(block.members, {}, &WeightBlock::Member::offset_bytes);
  const int64_t begin = first.offset_bytes - first.offset_bytes % kBufferAlignmentBytes;
  int64_t end = 0;
  for (const WeightBlock::Member& member : block.members) {
    end = std::max(end, member.offset_bytes + plan.buffers[member.buffer].bytes);
  }
  return {first.buffer, begin - first.offset_bytes, begin, end - begin};
}

StreamedPlan plan_streaming(const Plan& plan, std::span<const WeightBlock> blocks, int64_t room_bytes,
                            bool blocks_move) {
  return StreamPlanner(plan, blocks, blocks_move).quickest(room_bytes);
}

}  // namespace headrace
