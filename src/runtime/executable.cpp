#include "runtime/executable.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "passes/passes.h"
#include "plan/offload.h"
#include "runtime/courier.h"
#include "runtime/residency.h"
#include "runtime/steps.h"
#include "split/split.h"

namespace headrace {
namespace {

// Shorter stretches are launched as quickly one by one.
constexpr size_t kLeastStepsInRecording = 4;
// Queries, keys and values still go together.
constexpr int64_t kMostStreamedLinears = 4;
// Asking the host what it has free would slow a small call at a new size.
constexpr int64_t kLeastCheckedBytes = 32 << 20;
constexpr int64_t kLargestHostMarginBytes = 128 << 20;

// The host gives a result its memory only as it is written, so what is free does not yet allow for it.
void require_host_room(const Device& device, const Plan& plan) {
  int64_t needed_bytes = plan.arena_bytes;
  for (const Buffer& buffer : plan.buffers) needed_bytes += buffer.kind == Buffer::Kind::kOutput ? buffer.bytes : 0;
  if (needed_bytes < kLeastCheckedBytes) return;
  const int64_t free_bytes = device.free_bytes() + device.arena_bytes();
  if (needed_bytes <= free_bytes - std::min(free_bytes / 16, kLargestHostMarginBytes)) return;
  throw OutOfMemoryError(fmt::format(
      "This call needs {} MiB for its working memory and results, which is more than the machine can spare of its {} "
      "MiB. Use a smaller size or batch, or free some memory.",
      ceil_div(needed_bytes, 1 << 20), free_bytes >> 20));
}

}  // namespace

Executable::Executable(std::shared_ptr<Device> device, Graph graph, std::optional<int64_t> arena_limit_bytes,
                       OnHost on_host)
    : device_(std::move(device)), arena_limit_bytes_(arena_limit_bytes) {
  Capabilities capabilities = device_->backend().capabilities();
  if (on_host != OnHost::kNothing) {
    capabilities.max_grouped_linears = std::min(capabilities.max_grouped_linears, kMostStreamedLinears);
  }
  graph = run_passes(std::move(graph), capabilities);
  prepare(graph);
  const auto needed_bytes = [&] {
    return on_host == OnHost::kActivationsToo ? plan_offload(*plan_, {}, 0).device_bytes : plan_->arena_bytes;
  };
  if (arena_limit_bytes && needed_bytes() > *arena_limit_bytes) {
    const Plan whole = *plan_;
    const SplitGraph split = split_to_fit(
        graph, whole, needed_bytes(), *arena_limit_bytes,
        [&](const Graph& candidate) {
          prepare(candidate);
          return needed_bytes();
        },
        on_host == OnHost::kActivationsToo ? Stored::kOnHost : Stored::kOnDevice);
    prepare(split.graph);
    split_ops_ = split.split_ops;
  }
  check_plan(*plan_);
  cut_segments();
  addresses_.resize(plan_->buffers.size());
  checks_indices_ = checks_indices(*plan_);
}

void Executable::prepare(const Graph& graph) {
  Backend& backend = device_->backend();
  plan_ = std::make_unique<Plan>(make_plan(graph, backend.capabilities()));
  const std::scoped_lock lock(device_->mutex_);
  kernels_ = prepare_kernels(backend, *plan_);
}

Executable::~Executable() {
  const std::scoped_lock lock(device_->mutex_);
  segments_.clear();
  kernels_.clear();
  if (claimed_bytes_) device_->drop_claim(*claimed_bytes_);
}

void Executable::release() {
  const std::scoped_lock lock(device_->mutex_);
  if (!claimed_bytes_ || device_->running_) return;
  for (Segment& segment : segments_) segment.recording.reset();
  runs_at_these_addresses_ = 0;
  device_->drop_claim(*claimed_bytes_);
  claimed_bytes_.reset();
}

void Executable::keep_within(std::unique_ptr<Residency> residency) {
  residency_ = std::move(residency);
  arena_limit_bytes_.reset();
}

bool Executable::is_outgrown() const {
  return (split_ops_ > 0 || streamed_bytes_ > 0 || stored_bytes_ > 0) && residency_ && residency_->has_much_more_room();
}

int64_t Executable::held_bytes() const { return residency_ ? residency_->held_bytes() : arena_bytes(); }

int64_t Executable::host_bytes() const { return plan_->host_bytes; }

int64_t Executable::arena_bytes() const { return plan_->arena_bytes; }

std::vector<std::string_view> Executable::kernel_names() const { return names_of(kernels_); }

void Executable::cut_segments() {
  const auto moves = [&](const std::optional<View>& view) {
    return view && plan_->buffers[view->buffer].moves_between_calls();
  };
  std::vector<bool> meets_transfer(plan_->steps.size());
  for (const auto* transfers : {&plan_->fetches, &plan_->stores}) {
    for (const Transfer& transfer : *transfers) {
      meets_transfer[transfer.start_step] = meets_transfer[transfer.wait_step] = true;
    }
  }
  segments_.clear();
  for (size_t i = 0; i < plan_->steps.size(); ++i) {
    const Step& step = plan_->steps[i];
    const bool recordable = plan_->worth_recording && !plan_->buffers[step.result.buffer].moves_between_calls() &&
                            std::ranges::none_of(step.operands, moves);
    if (segments_.empty() || segments_.back().recordable != recordable || meets_transfer[i])
      segments_.push_back({i, i, recordable, nullptr});
    ++segments_.back().end;
  }
  for (Segment& segment : segments_) segment.recordable &= segment.end - segment.begin >= kLeastStepsInRecording;
}

void Executable::settle(const RunArguments& arguments) {
  residency_->settle(arguments.inputs);
  if (residency_->streamed() == streamed_) return;
  streamed_ = residency_->streamed();
  streamed_bytes_ = streamed_->streamed_bytes;
  stored_bytes_ = streamed_->stored_bytes;
  *plan_ = streamed_->plan;
  cut_segments();
  addresses_.resize(plan_->buffers.size());
  runs_at_these_addresses_ = 0;
  if (claimed_bytes_) device_->drop_claim(*claimed_bytes_);
  claimed_bytes_.reset();
}

void Executable::bind(const RunArguments& arguments) {
  if (std::ssize(arguments.inputs) != plan_->input_count || std::ssize(arguments.outputs) != plan_->output_count ||
      arguments.numbers.size() != plan_->number_dtypes.size()) {
    throw Error(fmt::format("The graph takes {} inputs, {} outputs and {} numbers, but was given {}, {} and {}.",
                            plan_->input_count, plan_->output_count, plan_->number_dtypes.size(),
                            arguments.inputs.size(), arguments.outputs.size(), arguments.numbers.size()));
  }
  if (arena_limit_bytes_ && plan_->arena_bytes > *arena_limit_bytes_) {
    throw OutOfMemoryError(fmt::format(
        "This graph needs {} bytes of working memory at its smallest split, but the limit is {}. Raise the limit, or "
        "use a smaller size or batch.",
        plan_->arena_bytes, *arena_limit_bytes_));
  }
  if (residency_) settle(arguments);
  if (device_->pager() == nullptr && plan_->arena_bytes > device_->arena_bytes()) require_host_room(*device_, *plan_);
  device_->grow_arena(plan_->arena_bytes);
  if (!claimed_bytes_) device_->claim(plan_->arena_bytes);
  claimed_bytes_ = plan_->arena_bytes;
  std::byte* const arena = device_->arena_->base();
  bool moved = false;
  for (size_t i = 0; i < addresses_.size(); ++i) {
    const Buffer& buffer = plan_->buffers[i];
    std::byte* address = nullptr;
    if (buffer.in_arena()) {
      address = arena + buffer.offset_bytes;
    } else if (buffer.kind == Buffer::Kind::kHost) {
      address = residency_->host_base() + buffer.offset_bytes;
    } else if (buffer.kind == Buffer::Kind::kOutput) {
      address = static_cast<std::byte*>(arguments.outputs[buffer.index]);
    } else {
      // check_plan has made sure that no step writes to an input.
      address = static_cast<std::byte*>(const_cast<void*>(arguments.inputs[buffer.index]));
    }
    moved = moved || (address != addresses_[i] && !buffer.moves_between_calls());
    addresses_[i] = address;
  }
  if (moved) {
    for (Segment& segment : segments_) segment.recording.reset();
    runs_at_these_addresses_ = 0;
  }
}

void Executable::launch(size_t step, Queue queue) const {
  launch_step(plan_->steps[step], *kernels_[step], addresses_, queue);
}

bool Executable::run_segment(Segment& segment, const RunArguments& arguments) {
  // Recording waits for the second run, since many plans and addresses are used only once. One that another thread
  // spoils comes back null.
  if (segment.recordable && !segment.recording && runs_at_these_addresses_ > 0) {
    segment.recording = device_->backend().record([&](Queue queue) {
      for (size_t step = segment.begin; step < segment.end; ++step) launch(step, queue);
    });
  }
  if (segment.recording) {
    segment.recording->replay(arguments.queue);
    return true;
  }
  for (size_t step = segment.begin; step < segment.end; ++step) {
    if (arguments.poll) arguments.poll();
    launch(step, arguments.queue);
  }
  return false;
}

void Executable::run_segments(const RunArguments& arguments) {
  Courier courier(*plan_, addresses_, device_->pager(), arguments.queue);
  bool replayed = false;
  for (Segment& segment : segments_) {
    courier.reach(segment.begin);
    replayed = run_segment(segment, arguments) || replayed;
  }
  ++runs_at_these_addresses_;
  replays_ += replayed ? 1 : 0;
}

void Executable::with_device(const RunArguments& arguments, const std::function<void()>& work) {
  const std::scoped_lock lock(device_->mutex_);
  if (device_->running_) throw Error("A model was called from inside another's run, by a signal handler or finaliser.");
  device_->running_ = true;
  const std::unique_ptr<bool, void (*)(bool*)> done(&device_->running_, [](bool* running) { *running = false; });
  device_->backend().submit(arguments.queue, [&] {
    bind(arguments);
    upload_numbers(device_->backend(), arguments.queue, *plan_, addresses_, arguments.numbers);
    work();
  });
}

void Executable::run(const RunArguments& arguments) {
  with_device(arguments, [&] {
    run_segments(arguments);
    if (checks_indices_ && !arguments.indices_are_checked) device_->backend().synchronize(arguments.queue);
  });
}

std::vector<StepTime> Executable::profile(const RunArguments& arguments, int repeats) {
  Backend& backend = device_->backend();
  std::vector<StepTime> times;
  with_device(arguments, [&] {
    Courier courier(*plan_, addresses_, device_->pager(), arguments.queue);
    for (size_t step = 0; step < kernels_.size(); ++step) {
      courier.reach(step);
      times.push_back(time_step(backend, arguments.queue, *plan_, step, *kernels_[step], addresses_, repeats));
    }
  });
  return times;
}

}  // namespace headrace
