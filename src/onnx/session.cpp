#include "onnx/session.h"

#include <chrono>
#include <unordered_set>
#include <utility>

#include "backends/registry.h"

namespace headrace::onnx {
namespace {

// Smaller neighbours are sent together, since each copy costs as much as this many bytes.
constexpr int64_t kStagingBytes = int64_t{1} << 20;
// Planning a stretch takes about four times as long as importing it.
constexpr int kMostPlanners = 4;

// One core is the caller's, and one the launcher's.
int planner_count() { return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) - 2, 1, kMostPlanners); }

// Adds its own lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  ~Stopwatch() { seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  double& seconds_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

Session::Session(const ModelOptions& options)
    : device_(open_device(options.device)),
      shares_memory_(options.device.starts_with("cpu")),
      pool_(*device_),
      plans_(device_, shares_memory_ ? 0 : planner_count()),
      launcher_(shares_memory_ ? 0 : 1) {}

void Session::begin_run(const Watch& watch) {
  watch_ = watch;
  plans_.begin_run();
}

void Session::end_run() noexcept {
  is_abandoned_ = true;
  await_launcher();
  is_abandoned_ = false;
  failure_ = nullptr;
  watch_ = {};
}

void Session::poll() const {
  if (watch_.poll) watch_.poll();
}

void Session::place(std::span<const Tensor> tensors, const std::function<void(Upload)>& send) {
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
  std::byte* next = block.get();
  Upload upload{.target = next};
  for (Storage* storage : missing) {
    storage->device = {block, next};
    next += round_up(storage->bytes, kBufferAlignmentBytes);
    upload.bytes.insert(upload.bytes.end(), storage->host, storage->host + storage->bytes);
    upload.bytes.resize(next - upload.target);
    if (std::ssize(upload.bytes) >= kStagingBytes || storage == missing.back()) {
      send(std::exchange(upload, {.target = next}));
    }
  }
}

void Session::send(const Upload& upload) {
  const auto lock = device_->lock();
  device_->backend().upload({}, upload.bytes, upload.target);
}

void Session::upload(std::span<const Tensor> tensors) {
  place(tensors, [&](const Upload& upload) { send(upload); });
}

void Session::run(Stretch stretch, bool is_awaited) {
  Job job{.numbers = std::move(stretch.numbers), .indices_are_checked = stretch.indices_are_checked};
  for (const auto& storage : stretch.outputs) {
    storage->device = pool_.allocate(storage->bytes);
    job.outputs.push_back(storage->device.get());
  }
  // Handing over what is awaited would only add the time that a thread takes to wake.
  const bool is_at_once =
      !launcher_.has_threads() || watch_.times != nullptr || (is_awaited && jobs_in_background_ == 0);
  {
    const Stopwatch stopwatch(statistics.planning_seconds);
    job.plan = plans_.find_or_make(std::move(stretch.graph), is_at_once || is_awaited);
    statistics.plans = plans_.made();
  }
  // From here on the uploads are sent whatever happens, since a weight that has a place counts as uploaded for good.
  place(stretch.inputs, [&](Upload upload) { job.uploads.push_back(std::move(upload)); });
  job.inputs.reserve(stretch.inputs.size());
  for (const Tensor& input : stretch.inputs) {
    const Storage& storage = *input->storage;
    job.inputs.push_back((storage.device ? storage.device.get() : storage.host) +
                         input->offset * size_bytes(input.dtype()));
  }
  has_run_ = true;
  const Stopwatch stopwatch(statistics.launching_seconds);
  if (is_at_once) return launch(job, watch_.poll ? std::ref(watch_.poll) : std::function<void()>());
  ++jobs_in_background_;
  launcher_.add([this, job = std::move(job)] { launch_in_background(job); });
}

void Session::launch(const Job& job, const std::function<void()>& poll) {
  for (const Upload& upload : job.uploads) send(upload);
  if (failure_ || is_abandoned_) return;
  const PlanCache::Plan& plan = job.plan.get();
  const RunArguments arguments{.inputs = job.inputs,
                               .outputs = job.outputs,
                               .numbers = job.numbers,
                               .poll = poll,
                               .indices_are_checked = job.indices_are_checked};
  try {
    plan.executable->run(arguments);
  } catch (const IndexError& error) {
    throw DeviceIndexError(error.what());
  }
  statistics.kernels += plan.steps;
  statistics.arena_bytes = std::max(statistics.arena_bytes, plan.executable->arena_bytes());
  if (watch_.times == nullptr) return;
  for (StepTime& time : plan.executable->profile(arguments, watch_.repeats)) {
    watch_.times->push_back({std::move(time.kernel), std::move(time.operands), time.seconds});
  }
  plan.executable->run(arguments);  // Timing has spoilt the outputs.
}

void Session::launch_in_background(const Job& job) noexcept {
  try {
    launch(job, {});
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
  }
  --jobs_in_background_;
}

// It spins, as the wait for the GPU after it does: waking would take longer than most of these waits.
void Session::await_launcher() const {
  while (jobs_in_background_ > 0) std::this_thread::yield();
}

void Session::wait() {
  if (!std::exchange(has_run_, false)) return;
  {
    const Stopwatch stopwatch(statistics.launching_seconds);
    await_launcher();
  }
  if (failure_) std::rethrow_exception(failure_);
  {
    // Now, while the device is busy.
    const Stopwatch stopwatch(statistics.planning_seconds);
    plans_.forget_old();
  }
  const Stopwatch stopwatch(statistics.waiting_seconds);
  const auto lock = device_->lock();
  device_->backend().synchronize({});
}

void Session::download(Storage& storage) {
  if (shares_memory_) {
    storage.host = storage.device.get();
    return;
  }
  const Stopwatch stopwatch(statistics.waiting_seconds);
  storage.allocate_on_host();
  const auto lock = device_->lock();
  device_->backend().download({}, storage.device.get(), {storage.host, static_cast<size_t>(storage.bytes)});
}

}  // namespace headrace::onnx
