// A plan: kernels in order, and where every byte that they touch lies.
#pragma once

#include <optional>

#include "graph/graph.h"
#include "ops/capabilities.h"

namespace headrace {

using BufferId = int32_t;
constexpr BufferId kNoBuffer = -1;
constexpr int64_t kNumberSlotBytes = 8;

struct Buffer {
  enum class Kind : uint8_t {
    kScratch,  // In the arena, from the first step that touches it to the last.
    kNumbers,  // In the arena, filled before the first step, a slot for each Number.
    kFetched,  // In the arena, a copy of some weights, from the start of its fetch to its last read.
    kHost,     // In the plan's host memory: a buffer between its store and its fetch, or one that kernels use there.
    kWeight,   // The caller's: a stable input.
    kInput,    // The caller's, and elsewhere on each call.
    kOutput,   // Likewise.
  };
  Kind kind = Kind::kScratch;
  int64_t bytes = 0;
  int64_t index = 0;         // Of the input or output.
  int64_t offset_bytes = 0;  // In the arena, or in the plan's host memory.

  bool in_arena() const { return kind == Kind::kScratch || kind == Kind::kNumbers || kind == Kind::kFetched; }
  bool moves_between_calls() const { return kind == Kind::kInput || kind == Kind::kOutput; }
};

struct View {
  BufferId buffer = kNoBuffer;
  int64_t offset_bytes = 0;
  Layout layout;
};

struct Step {
  Op op;
  std::vector<std::optional<View>> operands;
  View result;
  BufferId scratch = kNoBuffer;
};

// A copy that runs beside the kernels: a fetch into the arena, or a store from it to the host. Before a step, stores
// start, stores are awaited, fetches start and fetches are awaited, in that order.
struct Transfer {
  BufferId source = kNoBuffer;
  int64_t source_offset_bytes = 0;  // The copy fills its target, so that of a weight also covers its neighbours.
  BufferId target = kNoBuffer;
  int64_t start_step = 0;  // It starts when all the steps before this one have finished.
  int64_t wait_step = 0;   // This step, and those after it, wait for it.
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<size_t> phase_ends;         // For each Output::phase, the steps up to its last.
  std::vector<Transfer> fetches, stores;  // Each in the order both of their starts and of their waits.
  std::vector<DType> number_dtypes;
  int64_t input_count = 0;
  int64_t output_count = 0;
  int64_t arena_bytes = 0;
  int64_t host_bytes = 0;
  // Launching costs enough, next to the kernels, for a recording to pay.
  bool worth_recording = false;
};

// Orders a rewritten graph, chooses layouts, turns views into strides and adds the copies that remain.
Plan make_plan(const Graph& graph, const Capabilities& capabilities);

// Gives a step working memory of its own.
void add_scratch(Plan& plan, size_t step, int64_t bytes);
// Gives every buffer in the arena an offset, reusing memory and working in place, and sets arena_bytes.
// If that comes out larger than `wanted_bytes`, it tries much harder.
void assign_offsets(Plan& plan, std::optional<int64_t> wanted_bytes = {});
// Puts the targets of fetches in the gaps between the other buffers, and starts each fetch as early as an arena of
// `arena_bytes` allows. The arena grows past that only for one that fits nowhere.
void schedule_fetches(Plan& plan, int64_t arena_bytes);

// Works out lifetimes afresh and throws InternalError on any overlap, misalignment, overrun, broken op contract or read
// of memory that nothing wrote. A bad plan would corrupt results silently.
void check_plan(const Plan& plan);

}  // namespace headrace
