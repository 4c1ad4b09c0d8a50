#include "runtime/training_step.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "gradients/flow.h"
#include "passes/passes.h"

namespace headrace {
namespace {

constexpr size_t kLeastStepsInRecording = 4;
// An allocator that serves a steady loop hands out the same few addresses in turn.
constexpr size_t kMostPlacements = 4;
constexpr std::array<int64_t, 9> kStretches{1, 2, 3, 4, 6, 8, 12, 20, 32};
constexpr int64_t kStretchesToSaveMemory = 12;

}  // namespace

TrainingStep::TrainingStep(std::shared_ptr<Device> device, Graph forward, const TrainingOptions& options)
    : device_(std::move(device)),
      training_(gradients::differentiate(run_passes_before_differentiating(std::move(forward)), options.sources,
                                         options.bucket_bytes)) {
  fit(options);
  check_plan(plan_);
  cut_segments();
  addresses_.resize(plan_.buffers.size());
  checks_indices_ = checks_indices(plan_);
}

TrainingStep::~TrainingStep() {
  const auto lock = device_->lock();
  segments_.clear();
  kernels_.clear();
}

void TrainingStep::prepare(const gradients::Recomputation& recomputation) {
  const Capabilities capabilities = device_->backend().capabilities();
  recomputation_ = recomputation;
  plan_ = make_plan(run_passes_after_differentiating(with_recomputation(training_, recomputation), capabilities),
                    capabilities);
  const auto lock = device_->lock();
  kernels_ = prepare_kernels(device_->backend(), plan_);
}

void TrainingStep::fit(const TrainingOptions& options) {
  prepare({.cheap_ops = options.saves_memory, .stretches = options.saves_memory ? kStretchesToSaveMemory : 1});
  const int64_t limit_bytes = options.lease_limit_bytes.value_or(lease_bytes());
  std::pair best(lease_bytes(), recomputation_);
  for (const int64_t stretches : kStretches) {
    if (lease_bytes() <= limit_bytes) return;
    prepare({.cheap_ops = true, .stretches = stretches});
    if (lease_bytes() < best.first) best = {lease_bytes(), recomputation_};
  }
  if (lease_bytes() > best.first) prepare(best.second);
}

// Gradients are written where the caller wants them, at addresses that mostly recur. What else moves between calls is
// copied in and out around the recordings.
void TrainingStep::cut_segments() {
  segments_.resize(plan_.phase_ends.size());
  for (int32_t phase = 0; phase < std::ssize(segments_); ++phase) {
    std::vector<Segment>& segments = segments_[phase];
    for (size_t i = first_step(phase); i < plan_.phase_ends[phase]; ++i) {
      std::vector<BufferId> buffers{plan_.steps[i].result.buffer};
      for (const auto& operand : plan_.steps[i].operands) {
        if (operand) buffers.push_back(operand->buffer);
      }
      std::erase_if(buffers, [&](BufferId id) { return plan_.buffers[id].in_arena(); });
      const bool recordable = plan_.worth_recording && std::ranges::none_of(buffers, [&](BufferId id) {
                                const Buffer& buffer = plan_.buffers[id];
                                return phase == 0 ? buffer.moves_between_calls() : buffer.kind == Buffer::Kind::kInput;
                              });
      if (segments.empty() || segments.back().recordable != recordable) segments.push_back({i, i, recordable});
      Segment& segment = segments.back();
      ++segment.end;
      segment.callers_buffers.insert(segment.callers_buffers.end(), buffers.begin(), buffers.end());
    }
    for (Segment& segment : segments) segment.recordable &= segment.end - segment.begin >= kLeastStepsInRecording;
  }
}

void TrainingStep::release() {
  const auto lock = device_->lock();
  for (std::vector<Segment>& segments : segments_) {
    for (Segment& segment : segments) segment.placements.clear();
  }
}

std::vector<bool> TrainingStep::targets_reached_by(std::span<const int64_t> seeds) const {
  std::vector<Value> values;
  for (const int64_t seed : seeds) values.push_back(training_.graph.outputs()[training_.seeds.at(seed).output].value);
  const std::vector<bool> reached = gradients::reached_from(training_.graph, values);
  std::vector<bool> result;
  for (const gradients::Target& target : training_.targets) result.push_back(reached[target.value]);
  return result;
}

std::vector<int64_t> TrainingStep::inputs_read_from(int32_t phase) const {
  std::vector<bool> is_read(plan_.input_count);
  for (size_t i = first_step(phase); i < plan_.steps.size(); ++i) {
    for (const auto& operand : plan_.steps[i].operands) {
      if (!operand) continue;
      const Buffer& buffer = plan_.buffers[operand->buffer];
      if (buffer.kind == Buffer::Kind::kWeight || buffer.kind == Buffer::Kind::kInput) is_read[buffer.index] = true;
    }
  }
  std::vector<int64_t> inputs;
  for (int64_t i = 0; i < plan_.input_count - std::ssize(training_.seeds); ++i) {
    if (is_read[i]) inputs.push_back(i);
  }
  return inputs;
}

std::vector<std::string_view> TrainingStep::kernel_names(int32_t phase) const {
  return names_of(std::span(kernels_).first(plan_.phase_ends.at(phase)).subspan(first_step(phase)));
}

void TrainingStep::with_device(int32_t phase, std::byte* lease, const RunArguments& arguments,
                               const std::function<void()>& work) {
  const std::vector<Output>& outputs = training_.graph.outputs();
  const auto first_output = std::ranges::find(outputs, phase, &Output::phase) - outputs.begin();
  const auto output_count = std::ranges::count(outputs, phase, &Output::phase);
  if (output_count == 0 || std::ssize(arguments.inputs) != plan_.input_count ||
      std::ssize(arguments.outputs) != output_count || arguments.numbers.size() != plan_.number_dtypes.size()) {
    throw Error(fmt::format("Phase {} takes {} inputs, {} outputs and {} numbers, but was given {}, {} and {}.", phase,
                            plan_.input_count, output_count, plan_.number_dtypes.size(), arguments.inputs.size(),
                            arguments.outputs.size(), arguments.numbers.size()));
  }
  const auto lock = device_->lock();
  for (size_t i = 0; i < addresses_.size(); ++i) {
    const Buffer& buffer = plan_.buffers[i];
    if (buffer.in_arena()) {
      addresses_[i] = lease + buffer.offset_bytes;
    } else if (buffer.kind != Buffer::Kind::kOutput) {
      // check_plan has made sure that no step writes to an input, or touches another phase's output.
      addresses_[i] = static_cast<std::byte*>(const_cast<void*>(arguments.inputs[buffer.index]));
    } else if (outputs[buffer.index].phase == phase) {
      addresses_[i] = static_cast<std::byte*>(arguments.outputs[buffer.index - first_output]);
    }
  }
  Backend& backend = device_->backend();
  backend.submit(arguments.queue, [&] {
    if (phase == 0) upload_numbers(backend, arguments.queue, plan_, addresses_, arguments.numbers);
    work();
    if (phase == 0 && checks_indices_) backend.synchronize(arguments.queue);
  });
}

const Recording* TrainingStep::recording_of(Segment& segment, std::byte* lease) {
  if (!segment.recordable) return nullptr;
  Placement latest{{lease}};
  for (const BufferId buffer : segment.callers_buffers) latest.addresses.push_back(addresses_[buffer]);
  const auto known = std::ranges::find(segment.placements, latest.addresses, &Placement::addresses);
  if (known != segment.placements.end()) {
    latest.recording = std::move(known->recording);
    segment.placements.erase(known);
    if (!latest.recording) {
      latest.recording = device_->backend().record([&](Queue queue) {
        for (size_t step = segment.begin; step < segment.end; ++step) launch(step, queue);
      });
    }
  }
  segment.placements.insert(segment.placements.begin(), std::move(latest));
  if (segment.placements.size() > kMostPlacements) segment.placements.pop_back();
  return segment.placements.front().recording.get();
}

void TrainingStep::run(int32_t phase, std::byte* lease, const RunArguments& arguments) {
  with_device(phase, lease, arguments, [&] {
    bool replayed = false;
    for (Segment& segment : segments_[phase]) {
      if (const Recording* recording = recording_of(segment, lease)) {
        recording->replay(arguments.queue);
        replayed = true;
        continue;
      }
      for (size_t step = segment.begin; step < segment.end; ++step) {
        if (arguments.poll) arguments.poll();
        launch(step, arguments.queue);
      }
    }
    replays_ += replayed ? 1 : 0;
  });
}

std::vector<StepTime> TrainingStep::profile(int32_t phase, std::byte* lease, const RunArguments& arguments,
                                            int repeats) {
  std::vector<StepTime> times;
  with_device(phase, lease, arguments, [&] {
    for (size_t step = first_step(phase); step < plan_.phase_ends[phase]; ++step) {
      times.push_back(
          time_step(device_->backend(), arguments.queue, plan_, step, *kernels_[step], addresses_, repeats));
    }
  });
  return times;
}

}  // namespace headrace
