// Checks a finished plan by stepping through it. It shares no code with the planner, whose faults it is there to catch.
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/error.h"
#include "plan/plan.h"

namespace headrace {
namespace {

class PlanChecker {
 public:
  explicit PlanChecker(const Plan& plan)
      : plan_(plan), last_read_(plan.buffers.size(), -1), written_bytes_(plan.buffers.size()) {
    for (int64_t i = 0; i < std::ssize(plan.steps); ++i) {
      for (const auto& operand : plan.steps[i].operands) {
        if (operand) last_read_.at(operand->buffer) = i;
      }
    }
    const auto read_until = [&](BufferId id, int64_t step) { last_read_[id] = std::max(last_read_.at(id), step); };
    for (const Transfer& store : plan.stores) read_until(store.source, store.wait_step - 1);
    for (const Transfer& fetch : plan.fetches) read_until(fetch.source, fetch.wait_step);
    // A buffer that is fetched to have more written into it must last until then.
    for (int64_t i = 0; !plan.stores.empty() && i < std::ssize(plan.steps); ++i) {
      read_until(plan.steps[i].result.buffer, i);
    }
    for (BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
      const Buffer::Kind kind = plan.buffers[id].kind;
      if (kind == Buffer::Kind::kNumbers || kind == Buffer::Kind::kWeight || kind == Buffer::Kind::kInput) {
        written_bytes_[id] = plan.buffers[id].bytes;
      }
      if (kind == Buffer::Kind::kNumbers) occupy(id);
    }
  }

  void run() {
    for (; now_ < std::ssize(plan_.steps); ++now_) {
      std::erase_if(live_, [&](BufferId id) { return last_read_[id] < now_ && !plan_.buffers[id].in_arena(); });
      check_stores();
      std::erase_if(live_, [&](BufferId id) { return last_read_[id] < now_; });
      check_fetches();
      check_step(plan_.steps[now_]);
    }
    expect(awaited_ == plan_.fetches.size(), "a fetch is out of order or never awaited");
    expect(stores_awaited_ == plan_.stores.size(), "a store is out of order or never awaited");
    for (size_t id = 0; id < plan_.buffers.size(); ++id) {
      const Buffer& buffer = plan_.buffers[id];
      expect(buffer.kind != Buffer::Kind::kOutput || written_bytes_[id] == buffer.bytes, "an output is not filled");
    }
  }

 private:
  void expect(bool holds, std::string_view problem) const {
    if (holds) return;
    const std::string step = now_ < std::ssize(plan_.steps) ? to_string(plan_.steps[now_].op) : "the end";
    throw InternalError(fmt::format(
        "Headrace made a bad plan and did not run it: at step {} ({}), {}. Please report this; headrace.restore() "
        "makes the model run plain.",
        now_, step, problem));
  }

  // A stored buffer is never written again, so what the host gets is all that it has held.
  void check_stores() {
    for (; stores_started_ < plan_.stores.size() && plan_.stores[stores_started_].start_step == now_;
         ++stores_started_) {
      const Transfer& store = plan_.stores[stores_started_];
      const Buffer& source = plan_.buffers.at(store.source);
      const Buffer& target = plan_.buffers.at(store.target);
      expect(source.in_arena() && target.kind == Buffer::Kind::kHost && source.bytes == target.bytes,
             "a store does not copy a buffer of the arena to the host");
      expect(std::ranges::count(live_, store.source) == 1, "a store reads a buffer that is not alive");
      expect(std::ranges::count(live_, store.target) == 0, "a store writes to a buffer that is in use");
      stored_.push_back(store.source);
      occupy(store.target);
    }
    for (; stores_awaited_ < stores_started_ && plan_.stores[stores_awaited_].wait_step == now_; ++stores_awaited_) {
      const Transfer& store = plan_.stores[stores_awaited_];
      written_bytes_[store.target] = written_bytes_[store.source];
    }
  }

  // A target is taken from the start of its copy, and holds its contents only after the wait.
  void check_fetches() {
    for (; started_ < plan_.fetches.size() && plan_.fetches[started_].start_step == now_; ++started_) {
      const Transfer& fetch = plan_.fetches[started_];
      const Buffer& source = plan_.buffers.at(fetch.source);
      const Buffer& target = plan_.buffers.at(fetch.target);
      expect(source.kind == Buffer::Kind::kHost
                 ? target.kind == Buffer::Kind::kScratch && source.bytes == target.bytes
                 : source.kind == Buffer::Kind::kWeight && target.kind == Buffer::Kind::kFetched,
             "a fetch does not copy weights or a stored buffer into the arena");
      expect(written_bytes_[fetch.source] > 0, "a fetch starts before its store has been awaited");
      expect(last_read_[fetch.target] >= fetch.wait_step, "a fetch outlasts its buffer");
      occupy(fetch.target);
    }
    for (; awaited_ < started_ && plan_.fetches[awaited_].wait_step == now_; ++awaited_) {
      const Transfer& fetch = plan_.fetches[awaited_];
      const bool is_of_weights = plan_.buffers[fetch.source].kind == Buffer::Kind::kWeight;
      expect(written_bytes_[fetch.target] == 0, "a fetch lands on what a step has written");
      written_bytes_[fetch.target] = is_of_weights ? plan_.buffers[fetch.target].bytes : written_bytes_[fetch.source];
    }
  }

  void check_view(const View& view) {
    if (plan_.buffers.at(view.buffer).kind == Buffer::Kind::kOutput && plan_.phase_ends.size() > 1) {
      const int64_t phase =
          std::ranges::upper_bound(plan_.phase_ends, static_cast<size_t>(now_)) - plan_.phase_ends.begin();
      expect(output_phases_.try_emplace(view.buffer, phase).first->second == phase, "an output is used in two phases");
    }
    expect(
        view.offset_bytes >= 0 && view.offset_bytes + view.layout.span_bytes() <= plan_.buffers.at(view.buffer).bytes,
        "a view runs past its buffer");
    expect(view.offset_bytes % view.layout.alignment_bytes == 0, "a view is less aligned than it says");
  }

  void check_step(const Step& step) {
    std::vector<TensorType> types(step.operands.size());
    std::vector<const TensorType*> given(step.operands.size());
    for (size_t i = 0; i < step.operands.size(); ++i) {
      const auto& operand = step.operands[i];
      if (!operand) continue;
      check_view(*operand);
      expect(!needs_rows(step.op, i) || operand->layout.has_rows(), "an operand lacks rows");
      const int64_t read_bytes = operand->layout.is_dense() ? operand->layout.span_bytes() : 1;
      expect(written_bytes_[operand->buffer] >= read_bytes, "it reads memory that nothing wrote");
      types[i] = operand->layout.type();
      given[i] = &types[i];
    }
    const View& result = step.result;
    check_view(result);
    expect(infer_type(step.op, given) == result.layout.type(), "the result has the wrong type");
    expect(!writes_rows(step.op) || result.layout.has_rows(), "the result lacks rows");
    const Buffer& target = plan_.buffers[result.buffer];
    const bool is_ours = target.kind == Buffer::Kind::kScratch || target.kind == Buffer::Kind::kHost;
    expect(is_ours || target.kind == Buffer::Kind::kOutput, "it writes to an input");
    expect(std::ranges::count(stored_, result.buffer) == 0, "it writes to a buffer that has been stored");
    if (is_ours && std::ranges::count(live_, result.buffer) == 0) {
      expect(written_bytes_[result.buffer] == 0, "it writes to a buffer that has died");
      occupy(result.buffer);
    }
    if (!rewrites_operand(step)) written_bytes_[result.buffer] += result.layout.type().bytes();
    expect(written_bytes_[result.buffer] <= target.bytes, "an element is written twice");
    if (step.scratch != kNoBuffer) occupy(step.scratch);
  }

  static bool rewrites_operand(const Step& step) {
    for (size_t i = 0; i < step.operands.size(); ++i) {
      const auto& operand = step.operands[i];
      if (operand && may_overwrite(step.op, i) && operand->buffer == step.result.buffer &&
          operand->offset_bytes == step.result.offset_bytes && operand->layout.coincides_with(step.result.layout)) {
        return true;
      }
    }
    return false;
  }

  void occupy(BufferId id) {
    const Buffer& buffer = plan_.buffers.at(id);
    expect(buffer.offset_bytes % kBufferAlignmentBytes == 0, "a buffer is misaligned");
    const int64_t end_bytes = buffer.in_arena() ? plan_.arena_bytes : plan_.host_bytes;
    expect(buffer.offset_bytes >= 0 && buffer.offset_bytes + buffer.bytes <= end_bytes, "a buffer runs past the arena");
    for (const BufferId other_id : live_) {
      const Buffer& other = plan_.buffers[other_id];
      const bool apart = buffer.in_arena() != other.in_arena() ||
                         buffer.offset_bytes + buffer.bytes <= other.offset_bytes ||
                         other.offset_bytes + other.bytes <= buffer.offset_bytes;
      expect(apart || is_overwritten_in_place(other_id, id), "two live buffers overlap");
    }
    live_.push_back(id);
  }

  bool is_overwritten_in_place(BufferId old_id, BufferId new_id) const {
    const Step& step = plan_.steps[now_];
    if (step.result.buffer != new_id || last_read_[old_id] != now_) return false;
    const auto is_stored_next = [&](const Transfer& store) { return store.source == old_id; };
    if (std::ranges::any_of(plan_.stores, is_stored_next)) return false;
    const auto address = [&](const View& view) { return plan_.buffers[view.buffer].offset_bytes + view.offset_bytes; };
    for (size_t i = 0; i < step.operands.size(); ++i) {
      const auto& operand = step.operands[i];
      if (!operand || operand->buffer != old_id) continue;
      if (!may_overwrite(step.op, i) || address(*operand) != address(step.result) ||
          !operand->layout.coincides_with(step.result.layout)) {
        return false;
      }
    }
    return true;
  }

  const Plan& plan_;
  std::vector<int64_t> last_read_;
  std::vector<int64_t> written_bytes_;
  std::vector<BufferId> live_, stored_;
  std::map<BufferId, int64_t> output_phases_;
  int64_t now_ = 0;
  size_t started_ = 0, awaited_ = 0;  // Of the fetches.
  size_t stores_started_ = 0, stores_awaited_ = 0;
};

}  // namespace

void check_plan(const Plan& plan) { PlanChecker(plan).run(); }

}  // namespace headrace
