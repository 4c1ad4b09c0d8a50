#include "onnx/session.h"

#include <cstring>
#include <unordered_set>
#include <utility>

#include "backends/registry.h"

namespace headrace::onnx {
namespace {

// A step takes about 2 kB of host memory. Each plan is charged a few more, so that tiny ones are bounded too.
constexpr int64_t kMostCachedSteps = 4096;
constexpr int64_t kStepsChargedPerPlan = 8;
// Smaller neighbours are sent together, since each copy costs as much as this many bytes.
constexpr int64_t kStagingBytes = int64_t{1} << 20;

}  // namespace

Session::Session(const ModelOptions& options)
    : device_(open_device(options.device)),
      shares_memory_(options.device.starts_with("cpu")),
      pool_(device_->backend()) {}

void Session::poll() const {
  if (watch_.poll) watch_.poll();
}

void Session::upload(std::span<const Tensor> tensors) {
  if (shares_memory_) return;
  std::vector<Storage*> missing;
  std::unordered_set<const Storage*> seen;
  int64_t total_bytes = 0;
  for (const Tensor& tensor : tensors) {
    Storage* storage = tensor->storage.get();
    if (storage->device || !seen.insert(storage).second) continue;
    missing.push_back(storage);
    total_bytes += round_up(storage->bytes, kBufferAlignmentBytes);
  }
  if (total_bytes == 0) return;
  const std::shared_ptr<std::byte> block = pool_.allocate(total_bytes);
  std::vector<std::byte> staged;
  std::byte* next = block.get();
  for (const Storage* storage : missing) {
    const int64_t bytes = round_up(storage->bytes, kBufferAlignmentBytes);
    staged.insert(staged.end(), storage->host, storage->host + storage->bytes);
    staged.resize(staged.size() + bytes - storage->bytes);
    if (std::ssize(staged) < kStagingBytes && storage != missing.back()) continue;
    device_->backend().upload({}, staged, next);
    next += staged.size();
    staged.clear();
  }
  next = block.get();
  for (Storage* storage : missing) {
    storage->device = {block, next};
    next += round_up(storage->bytes, kBufferAlignmentBytes);
  }
}

Session::CachedPlan& Session::plan_for(Graph graph) {
  std::string key = graph.key();
  if (const auto found = plan_by_key_.find(key); found != plan_by_key_.end()) {
    plans_.splice(plans_.begin(), plans_, found->second);
    return plans_.front();
  }
  auto executable = std::make_unique<Executable>(device_, std::move(graph));
  const auto steps = std::ssize(executable->kernel_names());
  plans_.push_front({std::move(key), std::move(executable), steps});
  plan_by_key_.emplace(plans_.front().key, plans_.begin());
  cached_steps_ += steps + kStepsChargedPerPlan;
  ++statistics.plans;
  return plans_.front();
}

// The plan with the largest arena stays, or the arena would shrink only to grow again.
void Session::forget_old_plans() {
  bool kept_largest = false;
  while (cached_steps_ > kMostCachedSteps && plans_.size() > 2) {
    const auto oldest = std::prev(plans_.end());
    if (oldest->executable->arena_bytes() == statistics.arena_bytes && !std::exchange(kept_largest, true)) {
      plans_.splice(plans_.begin(), plans_, oldest);
      continue;
    }
    cached_steps_ -= oldest->steps + kStepsChargedPerPlan;
    plan_by_key_.erase(oldest->key);
    plans_.erase(oldest);
  }
}

void Session::run(Stretch stretch) {
  upload(stretch.inputs);
  std::vector<const void*> inputs;
  inputs.reserve(stretch.inputs.size());
  for (const Tensor& input : stretch.inputs) {
    inputs.push_back(address_of(*input->storage) + input->offset * size_bytes(input.dtype()));
  }
  std::vector<void*> outputs;
  for (const auto& storage : stretch.outputs) {
    if (shares_memory_) {
      storage->allocate_on_host();
      // It counts as the device's until it is asked for, so that a model is cut at the same places on every device.
      storage->device = {std::shared_ptr<std::byte>(), std::exchange(storage->host, nullptr)};
    } else {
      storage->device = pool_.allocate(storage->bytes);
    }
    outputs.push_back(storage->device.get());
  }
  const CachedPlan& plan = plan_for(std::move(stretch.graph));
  const RunArguments arguments{.inputs = inputs,
                               .outputs = outputs,
                               .numbers = stretch.numbers,
                               .poll = [this] { poll(); },
                               .indices_are_checked = stretch.indices_are_checked};
  has_queued_work_ = true;
  if (watch_.times != nullptr) {
    for (StepTime& time : plan.executable->profile(arguments, watch_.repeats)) {
      watch_.times->push_back({std::move(time.kernel), std::move(time.operands), time.seconds});
    }
  }
  plan.executable->run(arguments);
  statistics.kernels += plan.steps;
  statistics.arena_bytes = std::max(statistics.arena_bytes, plan.executable->arena_bytes());
  forget_old_plans();
}

void Session::wait() {
  if (std::exchange(has_queued_work_, false)) device_->backend().synchronize({});
}

void Session::download(Storage& storage) {
  wait();
  if (shares_memory_) {
    storage.host = storage.device.get();
    return;
  }
  storage.allocate_on_host();
  device_->backend().download({}, storage.device.get(), {storage.host, static_cast<size_t>(storage.bytes)});
}

}  // namespace headrace::onnx
