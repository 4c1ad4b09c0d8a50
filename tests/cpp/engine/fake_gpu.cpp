#include "engine/fake_gpu.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "backends/registry.h"
#include "core/error.h"
#include "support/workspace.h"

namespace headrace::testing {
namespace {

void take_device_bytes(FakeCard& card, int64_t bytes) {
  if (bytes > 0 && card.device_bytes + bytes > card.device_capacity_bytes - card.withheld_bytes)
    throw OutOfMemoryError("The card is full.");
  card.device_bytes += bytes;
  card.peak_device_bytes = std::max(card.peak_device_bytes, card.device_bytes);
}

class FakeArena final : public Arena {
 public:
  FakeArena(FakeCard& card, std::unique_ptr<Arena> memory) : card_(card), memory_(std::move(memory)) {}

  std::byte* base() const override { return memory_->base(); }
  int64_t size_bytes() const override { return size_bytes_; }
  void resize(int64_t bytes) override {
    bytes = round_up(bytes, FakeCard::kPageBytes);
    take_device_bytes(card_, bytes - size_bytes_);
    size_bytes_ = bytes;
    memory_->resize(bytes);
  }

 private:
  FakeCard& card_;
  std::unique_ptr<Arena> memory_;
  int64_t size_bytes_ = 0;
};

using Launches = std::vector<std::function<void()>>;

// Launches on a queue that points at a list are noted there, with their addresses, and not run.
class RecordableKernel final : public Kernel {
 public:
  explicit RecordableKernel(std::unique_ptr<Kernel> kernel) : kernel_(std::move(kernel)) {}

  std::string_view name() const override { return kernel_->name(); }
  int64_t scratch_bytes() const override { return kernel_->scratch_bytes(); }
  void launch(const Launch& launch) const override {
    if (launch.queue == Queue{}) return kernel_->launch(launch);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    reinterpret_cast<Launches*>(launch.queue.handle)
        ->emplace_back([this, launch, operands = std::vector(launch.operands.begin(), launch.operands.end())] {
          kernel_->launch({{}, operands, launch.result, launch.scratch});
        });
  }

 private:
  std::unique_ptr<Kernel> kernel_;
};

struct FakeRecording final : Recording {
  Launches launches;

  void replay(Queue /*queue*/) const override {
    for (const auto& launch : launches) launch();
  }
};

class FakeBackend final : public Backend {
 public:
  explicit FakeBackend(FakeCard& card) : card_(card) {}

  std::string description() const override { return "a fake GPU"; }
  Capabilities capabilities() const override { return {.records = true}; }
  std::unique_ptr<Arena> make_arena() override { return std::make_unique<FakeArena>(card_, cpu_.make_arena()); }
  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    return std::make_unique<RecordableKernel>(cpu_.prepare(spec));
  }
  void submit(Queue queue, const std::function<void()>& work) override { cpu_.submit(queue, work); }
  std::unique_ptr<Recording> record(const std::function<void(Queue)>& work) override {
    auto recording = std::make_unique<FakeRecording>();
    work({reinterpret_cast<uintptr_t>(&recording->launches)});
    ++card_.recordings;
    return recording;
  }
  void upload(Queue queue, std::span<const std::byte> from, void* to) override { cpu_.upload(queue, from, to); }
  void download(Queue queue, const void* from, std::span<std::byte> to) override { cpu_.download(queue, from, to); }
  void synchronize(Queue queue) override { cpu_.synchronize(queue); }

 private:
  FakeCard& card_;
  Backend& cpu_ = open_device("cpu")->backend();
};

class FakePages final : public Pages {
 public:
  FakePages(FakeCard& card, int64_t bytes, Place place) : card_(card), memory_(bytes), address_(memory_.data()) {
    occupy(place);
  }
  ~FakePages() override {
    card_.device_bytes -= on_device_ ? std::ssize(memory_) : 0;
    card_.host_bytes -= has_host_memory_ ? std::ssize(memory_) : 0;
  }
  FakePages(const FakePages&) = delete;
  FakePages& operator=(const FakePages&) = delete;

  std::byte* address() const override { return address_; }
  void move_to(Place place) override {
    EXPECT_TRUE(card_.moves_pages);
    EXPECT_NE(place == Place::kDevice, on_device_) << "Pages were moved to where they are.";
    occupy(place);
    ++card_.moves;
  }

  void drop_host_memory() override {
    EXPECT_TRUE(on_device_);
    card_.host_bytes -= std::exchange(has_host_memory_, false) ? std::ssize(memory_) : 0;
  }

 private:
  void occupy(Place place) {
    const int64_t bytes = std::ssize(memory_);
    take_device_bytes(card_, (place == Place::kDevice ? bytes : 0) - (on_device_ ? bytes : 0));
    on_device_ = place == Place::kDevice;
    if (on_device_ || std::exchange(has_host_memory_, true)) return;
    card_.host_bytes += bytes;
    EXPECT_LE(card_.host_bytes, card_.host_capacity_bytes) << "The process would have been killed.";
  }

  FakeCard& card_;
  std::vector<std::byte> memory_;
  std::byte* address_;
  bool on_device_ = false, has_host_memory_ = false;
};

class FakePager final : public Pager {
 public:
  explicit FakePager(FakeCard& card) : card_(card) {}

  int64_t page_bytes() const override { return FakeCard::kPageBytes; }
  bool moves_pages() const override { return card_.moves_pages; }
  int64_t free_bytes(Place place) const override {
    return place == Place::kDevice ? card_.device_capacity_bytes - card_.device_bytes
                                   : card_.host_capacity_bytes - card_.host_bytes;
  }
  int64_t withheld_bytes() const override { return card_.admits_withholding ? card_.withheld_bytes : 0; }
  std::unique_ptr<Pages> allocate(int64_t bytes, Place place) override {
    return std::make_unique<FakePages>(card_, bytes, place);
  }

  void start_copy(Queue /*queue*/, Place place, size_t ticket, std::span<const std::byte> from, void* to) override {
    lane_to(place).push_back({ticket, from, {from.begin(), from.end()}, static_cast<std::byte*>(to)});
    std::fill_n(static_cast<std::byte*>(to), from.size(), kPoison);
    ++card_.copies_in_flight;
  }
  void await_copy(Queue /*queue*/, Place place, size_t ticket) override {
    for (auto& copies = lane_to(place); !copies.empty() && copies.front().ticket <= ticket; copies.pop_front()) {
      const PendingCopy& copy = copies.front();
      EXPECT_TRUE(std::ranges::equal(copy.from, copy.at_start)) << "A copy's source changed while it was in flight.";
      std::ranges::copy(copy.from, copy.to);
      --card_.copies_in_flight;
    }
  }

 private:
  struct PendingCopy {
    size_t ticket;
    std::span<const std::byte> from;
    std::vector<std::byte> at_start;
    std::byte* to;
  };

  std::deque<PendingCopy>& lane_to(Place place) { return place == Place::kDevice ? to_device_ : to_host_; }

  FakeCard& card_;
  std::deque<PendingCopy> to_device_, to_host_;
};

}  // namespace

std::shared_ptr<Device> make_fake_gpu(FakeCard& card) {
  return std::make_shared<Device>(std::make_unique<FakeBackend>(card), std::make_unique<FakePager>(card));
}

}  // namespace headrace::testing
