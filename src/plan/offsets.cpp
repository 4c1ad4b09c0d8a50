// Packs a plan's buffers into the arena.
#include <algorithm>
#include <numeric>

#include "plan/packing.h"
#include "plan/plan.h"

namespace headrace {
namespace {

// For the buffers in the arena, or for those on the host.
std::vector<Slot> one_slot_each(const Plan& plan, bool on_host = false) {
  std::vector<Slot> slots(plan.buffers.size());
  const auto touch = [&](BufferId buffer, int64_t step) {
    if (buffer == kNoBuffer) return;
    if (on_host ? plan.buffers[buffer].kind != Buffer::Kind::kHost : !plan.buffers[buffer].in_arena()) return;
    Slot& slot = slots[buffer];
    slot.bytes = round_up(plan.buffers[buffer].bytes, kBufferAlignmentBytes);
    slot.first_step = std::min(slot.first_step, step);
    slot.last_step = std::max(slot.last_step, step);
  };
  // Numbers are uploaded before the first step, whether or not a step reads them.
  for (BufferId buffer = 0; buffer < std::ssize(plan.buffers); ++buffer) {
    if (plan.buffers[buffer].kind == Buffer::Kind::kNumbers) touch(buffer, 0);
  }
  for (int64_t i = 0; i < std::ssize(plan.steps); ++i) {
    const Step& step = plan.steps[i];
    for (const auto& operand : step.operands) touch(operand ? operand->buffer : kNoBuffer, i);
    touch(step.result.buffer, i);
    touch(step.scratch, i);
  }
  for (const Transfer& store : plan.stores) {
    touch(store.source, store.wait_step - 1);
    touch(store.target, store.start_step);
    slots[store.source].is_stored = true;
  }
  for (const Transfer& fetch : plan.fetches) {
    touch(fetch.source, fetch.wait_step);
    touch(fetch.target, fetch.start_step);
    slots[fetch.target].is_fetched = true;
  }
  return slots;
}

bool fills_scratch_buffer(const Plan& plan, const View& view) {
  const Buffer& buffer = plan.buffers[view.buffer];
  return buffer.kind == Buffer::Kind::kScratch && view.layout.type().bytes() == buffer.bytes && view.layout.is_dense();
}

// Every read of the buffer in this step is of the very element that is then written.
bool can_overwrite(const Step& step, BufferId buffer) {
  for (size_t i = 0; i < step.operands.size(); ++i) {
    const auto& operand = step.operands[i];
    if (operand && operand->buffer == buffer &&
        !(may_overwrite(step.op, i) && operand->offset_bytes == 0 &&
          operand->layout.coincides_with(step.result.layout))) {
      return false;
    }
  }
  return true;
}

// Hands a dying operand's slot on to the result. Returns the slot of each buffer.
std::vector<BufferId> work_in_place(const Plan& plan, std::vector<Slot>& slots) {
  std::vector<BufferId> slot_of(slots.size());
  std::iota(slot_of.begin(), slot_of.end(), 0);
  for (int64_t i = 0; i < std::ssize(plan.steps); ++i) {
    const Step& step = plan.steps[i];
    if (!fills_scratch_buffer(plan, step.result) || slots[step.result.buffer].is_fetched) continue;
    for (const auto& operand : step.operands) {
      if (!operand || !fills_scratch_buffer(plan, *operand)) continue;
      Slot& slot = slots[slot_of[operand->buffer]];
      if (slot.last_step != i || slot.is_stored || !can_overwrite(step, operand->buffer)) continue;
      slot.last_step = slots[step.result.buffer].last_step;
      slot.is_stored = slots[step.result.buffer].is_stored;
      slots[step.result.buffer] = {};
      slot_of[step.result.buffer] = slot_of[operand->buffer];
      break;
    }
  }
  return slot_of;
}

// Largest first, each at the lowest offset that is free for its whole life. Those that live for most of the run, such
// as a clip's finished frames, go below all others, so that their size does not change how the rest are packed.
int64_t pack(std::vector<Slot>& slots, int64_t step_count) {
  std::vector<Slot*> waiting;
  for (Slot& slot : slots) {
    if (slot.bytes > 0) waiting.push_back(&slot);
  }
  const auto rank = [&](const Slot* slot) {
    return std::pair(2 * (slot->last_step - slot->first_step) > step_count, slot->bytes);
  };
  std::stable_sort(waiting.begin(), waiting.end(), [&](const Slot* a, const Slot* b) { return rank(a) > rank(b); });
  std::vector<Slot> by_offset;
  int64_t total_bytes = 0;
  for (Slot* slot : waiting) {
    slot->offset_bytes = lowest_free_offset(by_offset, *slot);
    insert_by_offset(by_offset, *slot);
    total_bytes = std::max(total_bytes, slot->offset_bytes + slot->bytes);
  }
  return total_bytes;
}

}  // namespace

void assign_offsets(Plan& plan, std::optional<int64_t> wanted_bytes) {
  std::vector<Slot> slots = one_slot_each(plan);
  const std::vector<BufferId> slot_of = work_in_place(plan, slots);
  plan.arena_bytes = pack(slots, std::ssize(plan.steps));
  if (wanted_bytes) plan.arena_bytes = pack_tighter(slots, plan.arena_bytes, *wanted_bytes);
  for (size_t i = 0; i < plan.buffers.size(); ++i) plan.buffers[i].offset_bytes = slots[slot_of[i]].offset_bytes;
}

Slots slots_of(const Plan& plan) {
  Slots result{one_slot_each(plan)};
  result.slot_of = work_in_place(plan, result.slots);
  for (size_t i = 0; i < plan.buffers.size(); ++i) result.slots[i].offset_bytes = plan.buffers[i].offset_bytes;
  return result;
}

void assign_host_offsets(Plan& plan) {
  std::vector<Slot> slots = one_slot_each(plan, true);
  plan.host_bytes = pack(slots, std::ssize(plan.steps));
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    if (plan.buffers[i].kind == Buffer::Kind::kHost) plan.buffers[i].offset_bytes = slots[i].offset_bytes;
  }
}

void schedule_fetches(Plan& plan, int64_t arena_bytes) {
  if (plan.fetches.empty()) return;
  std::vector<Slot> slots = one_slot_each(plan);
  std::vector<Slot> by_offset;
  for (size_t i = 0; i < slots.size(); ++i) {
    slots[i].offset_bytes = plan.buffers[i].offset_bytes;
    if (slots[i].bytes > 0 && plan.buffers[i].kind != Buffer::Kind::kFetched) insert_by_offset(by_offset, slots[i]);
  }
  int64_t earliest = 0;
  for (Transfer& fetch : plan.fetches) {
    Slot& slot = slots[fetch.target];
    for (int64_t latest = fetch.wait_step; earliest < latest;) {
      slot.first_step = std::midpoint(earliest, latest);
      if (lowest_free_offset(by_offset, slot) + slot.bytes <= std::max(arena_bytes, plan.arena_bytes)) {
        latest = slot.first_step;
      } else {
        earliest = slot.first_step + 1;
      }
    }
    fetch.start_step = slot.first_step = earliest;
    plan.buffers[fetch.target].offset_bytes = slot.offset_bytes = lowest_free_offset(by_offset, slot);
    insert_by_offset(by_offset, slot);
    plan.arena_bytes = std::max(plan.arena_bytes, slot.offset_bytes + slot.bytes);
  }
}

}  // namespace headrace
