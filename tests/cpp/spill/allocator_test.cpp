#include "spill/allocator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "core/error.h"
#include "fake_driver.h"

namespace headrace::spill {
namespace {

using ::testing::HasSubstr;

constexpr int64_t kCardPages = 8, kHostPages = 16;
constexpr PoolId kPool{1, 0};
int stream_names[3];
void *const kMain = &stream_names[0], *const kSide = &stream_names[1], *const kCapturing = &stream_names[2];

class SpillTest : public ::testing::Test {
 protected:
  SpillTest() { host_.set_limit(kHostPages * kPageBytes); }

  // Every new block is written, so the driver objects if its pages are later unmapped without a wait.
  Range bytes(int64_t count, Stream stream = kMain, int value = 0) {
    const Range range{allocator_.allocate(count, stream), count};
    driver_.write(range, value);
    return range;
  }
  Range pages(int64_t count, Stream stream = kMain, int value = 0) { return bytes(count * kPageBytes, stream, value); }
  void free(Range range) { allocator_.free(range.begin); }
  int64_t on_host(Range range) const { return driver_.pages_behind(range, Place::kHost); }

  std::string refusal(int64_t count) {
    try {
      allocator_.allocate(count, kMain);
    } catch (const OutOfMemoryError& error) {
      return error.what();
    }
    return "";
  }

  void begin_capture() {
    allocator_.begin_capture(kPool, [](Stream stream) { return stream == kCapturing; });
    driver_.is_capturing = true;
  }
  void end_capture() {
    driver_.is_capturing = false;
    allocator_.end_capture(kPool);
  }

  FakeDriver driver_{kCardPages * kPageBytes + PageTable::kHeadroomBytes};
  int64_t available_bytes_ = int64_t{64} << 30;
  HostBudget host_{[this] { return available_bytes_; }};
  Time now_ = Time{} + std::chrono::hours(1);
  int spills_ = 0, reminders_ = 0;
  std::vector<int64_t> asked_bytes_;
  Allocator allocator_{0,
                       driver_,
                       host_,
                       {[this] { ++spills_; }, [this] { ++reminders_; }, [this] { return now_; },
                        [this](int64_t count) { asked_bytes_.push_back(count); }}};
};

TEST_F(SpillTest, AnOlderCacheMakesWayForShortLivedBlocksAndReturnsWhenTheyStop) {
  const Range weights = pages(3, kMain, 1), cache = pages(4, kMain, 2);
  for (int i = 0; i < YoungBlocks::kCount; ++i) free(pages(1));
  Range busy = pages(3);
  EXPECT_EQ(on_host(busy), 2);
  const int reminders = reminders_;
  free(busy);
  EXPECT_GT(reminders_, reminders);
  for (int step = 0; step < 4; ++step) {
    now_ += Allocator::kCalmTime;
    allocator_.rebalance();
    busy = pages(3);
    EXPECT_EQ(std::tuple(on_host(weights), on_host(cache), on_host(busy)), std::tuple(0, 2, 0));
    free(busy);
  }
  EXPECT_EQ(allocator_.statistics().moved_back_bytes, 0);
  now_ += 2 * YoungBlocks::kMemory;
  allocator_.rebalance();
  EXPECT_EQ(on_host(cache), 0);
  EXPECT_TRUE(driver_.holds(cache, 2));
}

TEST_F(SpillTest, ARepeatedStepMakesNoDriverCall) {
  const auto step = [&] {
    const Range first = pages(2), scalar = bytes(4), second = bytes(3 * kPageBytes / 2);
    for (const Range range : {first, second, scalar}) free(range);
  };
  step();
  const int64_t calls = driver_.call_count;
  step();
  EXPECT_EQ(driver_.call_count, calls);
  EXPECT_EQ(spills_, 0);
}

TEST_F(SpillTest, BlocksAreAlignedAndNeighboursMerge) {
  EXPECT_EQ(allocator_.allocate(0, kMain), 0U);
  const Range first = bytes(1), second = bytes(513), third = bytes(1);
  bytes(1);
  EXPECT_EQ(second.begin, first.begin + 512);
  EXPECT_EQ(third.begin, second.begin + 1024);
  for (const Range range : {first, third, second}) free(range);
  EXPECT_EQ(bytes(2048).begin, first.begin);
}

TEST(SpillHeap, AdjacentRegionsNeverMerge) {
  Heap heap;
  heap.add_region({1024, 1024});
  heap.add_region({2048, 1024});
  for (const Range range : {*heap.take(1024), *heap.take(1024)}) heap.give_back(range);
  EXPECT_FALSE(heap.take(2048));
  EXPECT_TRUE(heap.is_unused());
}

TEST_F(SpillTest, OnlyWhatDoesNotFitSpills) {
  EXPECT_EQ(on_host(pages(kCardPages - 2)), 0);
  EXPECT_EQ(on_host(pages(5)), 3);
  EXPECT_EQ(spills_, 1);
  EXPECT_EQ(driver_.free_bytes(), PageTable::kHeadroomBytes);
  EXPECT_EQ(on_host(bytes(4)), 0);
}

TEST_F(SpillTest, OthersAreAskedForIdleMemoryBeforeTheFirstSpillOnly) {
  pages(kCardPages);
  EXPECT_TRUE(asked_bytes_.empty());
  pages(2);
  pages(1);
  EXPECT_EQ(asked_bytes_, std::vector{2 * kPageBytes + PageTable::kHeadroomBytes});
}

TEST_F(SpillTest, FragmentsAndOtherStreamsCachesAreUsedBeforeTheHost) {
  const Range gap = pages(3), kept = pages(1, kMain, 7), other_stream = pages(4, kSide);
  free(gap);
  free(other_stream);
  EXPECT_EQ(allocator_.bytes_without_spilling(), 7 * kPageBytes);
  EXPECT_EQ(on_host(pages(7)), 0);
  EXPECT_TRUE(driver_.holds(kept, 7));
  EXPECT_EQ(allocator_.statistics().synchronizations, 1);
}

TEST_F(SpillTest, SpillsWhenAnotherProgramTakesTheCardFirst) {
  driver_.is_card_taken = true;
  EXPECT_EQ(on_host(pages(2)), 2);
}

TEST_F(SpillTest, SpillsBeyondTheMemoryFraction) {
  allocator_.set_memory_fraction(2.0 * kPageBytes / static_cast<double>(driver_.total_bytes()));
  EXPECT_EQ(on_host(pages(5)), 3);
}

TEST_F(SpillTest, CachedHostPagesGiveWayToTheCardAndAreKept) {
  const Range first = pages(kCardPages - 1);
  pages(1);
  const Range spilled = pages(2);
  pages(1);
  free(spilled);
  free(first);
  const Range again = pages(2);
  EXPECT_EQ(again.begin, spilled.begin);
  EXPECT_EQ(on_host(again), 0);
  EXPECT_EQ(on_host(pages(kCardPages - 1)), 2);
  EXPECT_EQ(driver_.host_pages_created, 3);
}

TEST_F(SpillTest, TooMuchIsRefusedBeforeAnyPageIsMade) {
  EXPECT_THAT(refusal((kCardPages + kHostPages + 1) * kPageBytes),
              HasSubstr(R"(allocate 400 MiB, but "cuda:0" has room for 128 MiB and the host for 256 MiB)"));
  for (const int64_t absurd : {std::numeric_limits<int64_t>::max(), int64_t{-1}}) EXPECT_NE(refusal(absurd), "");
  EXPECT_EQ(allocator_.statistics().pages_created, 0);
  EXPECT_EQ(allocator_.statistics().refusals, 3);
  EXPECT_EQ(on_host(pages(kCardPages + kHostPages)), kHostPages);
}

TEST_F(SpillTest, AContainerThatFillsUpLowersTheLimit) {
  available_bytes_ = HostBudget::kMarginBytes + 2 * kPageBytes;
  EXPECT_THAT(refusal((kCardPages + 3) * kPageBytes), HasSubstr("the host for 32 MiB"));
  EXPECT_EQ(on_host(pages(kCardPages + 2)), 2);
}

TEST_F(SpillTest, TheLimitStaysWithinWhatIsAvailable) {
  available_bytes_ = HostBudget::kMarginBytes + 4 * kPageBytes;
  host_.set_limit(std::nullopt);
  EXPECT_EQ(host_.limit_bytes(), 3 * kPageBytes);
  host_.set_limit(100 * kPageBytes);
  EXPECT_EQ(host_.limit_bytes(), 4 * kPageBytes);
}

TEST_F(SpillTest, GpusShareTheHostLimit) {
  FakeDriver other_driver(PageTable::kHeadroomBytes);
  Allocator other(1, other_driver, host_);
  const Address block = other.allocate(kHostPages * kPageBytes, kMain);
  EXPECT_NE(refusal((kCardPages + 1) * kPageBytes), "");
  other.free(block);
  other.empty_cache();
  EXPECT_EQ(on_host(pages(kCardPages + 1)), 1);
}

TEST_F(SpillTest, ABlockUsedOnAnotherStreamWaitsForIt) {
  const Range shared = pages(1);
  EXPECT_TRUE(allocator_.record_stream(shared.begin, kSide));
  EXPECT_FALSE(allocator_.record_stream(shared.begin + 1, kSide));
  free(shared);
  EXPECT_EQ(allocator_.statistics().block_bytes.all.current, 0);
  EXPECT_EQ(allocator_.statistics().active_bytes.all.current, kPageBytes);
  EXPECT_NE(pages(1).begin, shared.begin);
  driver_.finish(kSide);
  EXPECT_NE(pages(1, kSide).begin, shared.begin);
  EXPECT_EQ(pages(1).begin, shared.begin);
  EXPECT_EQ(driver_.event_count(), 0);
}

TEST_F(SpillTest, WaitsForAnotherStreamRatherThanSpill) {
  const Range shared = pages(kCardPages);
  allocator_.record_stream(shared.begin, kSide);
  free(shared);
  EXPECT_EQ(on_host(pages(kCardPages)), 0);
}

TEST_F(SpillTest, AGraphKeepsItsPagesUntilThePoolsLastRelease) {
  Range temporary;
  for (int graph = 0; graph < 2; ++graph) {
    begin_capture();
    temporary = pages(3, kCapturing, 7);
    free(temporary);
    end_capture();
  }
  EXPECT_EQ(driver_.page_count(Place::kDevice), 3);
  allocator_.release_pool(kPool);
  allocator_.empty_cache();
  const Range outside = pages(kCardPages, kCapturing);
  EXPECT_EQ(on_host(outside), 3);
  EXPECT_TRUE(driver_.holds(temporary, 7));

  free(outside);
  allocator_.release_pool(kPool);
  allocator_.empty_cache();
  EXPECT_EQ(driver_.page_count(Place::kDevice) + driver_.page_count(Place::kHost), 0);
  EXPECT_EQ(driver_.region_count(), 0);
  EXPECT_EQ(host_.held_bytes(), 0);
}

TEST_F(SpillTest, NothingWaitsOrMovesDuringACapture) {
  const Range cached = pages(kCardPages - 1), shared = pages(1);
  allocator_.record_stream(shared.begin, kSide);
  free(cached);
  begin_capture();
  free(shared);
  const Range result = pages(2, kCapturing, 7);
  now_ += Allocator::kCalmTime;
  allocator_.empty_cache();
  allocator_.rebalance();
  allocator_.move_out(kPageBytes);
  EXPECT_EQ(on_host(result), 2);
  end_capture();

  allocator_.rebalance();
  EXPECT_EQ(on_host(result), 0);
  EXPECT_TRUE(driver_.holds(result, 7));
  EXPECT_EQ(driver_.event_count(), 1);
}

TEST_F(SpillTest, BlocksMoveBackIntoCacheOnlyOnceItIsCalm) {
  const Range busy = pages(kCardPages), spilled = pages(3, kMain, 7);
  free(busy);
  EXPECT_EQ(reminders_, 1);
  allocator_.rebalance();
  EXPECT_EQ(on_host(spilled), 3);

  now_ += Allocator::kCalmTime;
  free(bytes(4));
  EXPECT_EQ(reminders_, 2);
  allocator_.rebalance();
  EXPECT_EQ(on_host(spilled), 0);
  EXPECT_TRUE(driver_.holds(spilled, 7));
  EXPECT_EQ(allocator_.statistics().moved_back_bytes, 3 * kPageBytes);

  now_ += Allocator::kCalmTime;
  free(bytes(4));
  EXPECT_EQ(reminders_, 2);
}

TEST_F(SpillTest, BlocksMoveBackAsFarAsAnotherProgramLeavesRoom) {
  driver_.foreign_bytes = kCardPages * kPageBytes;
  const Range spilled = pages(3, kMain, 7);
  driver_.foreign_bytes -= 2 * kPageBytes;
  allocator_.rebalance();
  EXPECT_EQ(on_host(spilled), 1);
  EXPECT_TRUE(driver_.holds(spilled, 7));
}

TEST_F(SpillTest, MovingOutFreesTheCacheFirstAndNothingInVain) {
  const Range kept = pages(kCardPages - 2, kMain, 7);
  free(pages(2));
  allocator_.move_out((kCardPages + 1) * kPageBytes);
  EXPECT_EQ(on_host(kept), 0);
  allocator_.move_out(5 * kPageBytes);
  EXPECT_EQ(on_host(kept), 3);
  EXPECT_EQ(driver_.free_bytes(), PageTable::kHeadroomBytes + 5 * kPageBytes);
  EXPECT_TRUE(driver_.holds(kept, 7));
}

TEST_F(SpillTest, CachedHostPagesDoNotCountAsReserved) {
  const Range block = bytes((kCardPages + 2) * kPageBytes - 1);
  EXPECT_EQ(allocator_.statistics().reserved_bytes.large.current, (kCardPages + 2) * kPageBytes);
  EXPECT_EQ(allocator_.statistics().requested_bytes.all.current, block.bytes);
  free(block);
  EXPECT_EQ(allocator_.statistics().reserved_bytes.all.current, kCardPages * kPageBytes);
  EXPECT_EQ(allocator_.statistics().spilled_bytes.all.peak, 2 * kPageBytes);
  allocator_.reset_peaks();
  allocator_.reset_totals();
  EXPECT_EQ(allocator_.statistics().block_bytes.all.peak, 0);
  EXPECT_EQ(allocator_.statistics().block_bytes.all.freed, 0);
}

TEST_F(SpillTest, RandomUseLosesNoDataAndLeaksNothing) {
  std::mt19937 random(1);
  std::map<int, Range> live;
  for (int step = 1; step <= 5000; ++step) {
    now_ += std::chrono::milliseconds(100);
    const auto choice = random() % 100;
    Stream stream = random() % 2 == 0 ? kMain : kSide;
    if (choice < 48) {
      const int64_t largest = choice < 10 ? 4096 : 4 * kPageBytes;
      try {
        live[step] = bytes(1 + static_cast<int64_t>(random()) % largest, stream, step);
      } catch (const OutOfMemoryError&) {
        ASSERT_FALSE(live.empty());
      }
    } else if (choice < 92 && !live.empty()) {
      const auto [value, range] = *std::next(live.begin(), static_cast<int64_t>(random() % live.size()));
      if (choice < 60) allocator_.record_stream(range.begin, stream);
      free(range);
      live.erase(value);
    } else if (choice < 97) {
      allocator_.rebalance();
    } else if (choice < 99) {
      allocator_.move_out(2 * kPageBytes);
    } else {
      allocator_.empty_cache();
    }
    for (const auto& [value, range] : live) ASSERT_TRUE(driver_.holds(range, value)) << "at step " << step;
    ASSERT_LE(driver_.page_count(Place::kHost), kHostPages);
  }
  for (const auto& [value, range] : live) free(range);
  allocator_.empty_cache();
  const Statistics statistics = allocator_.statistics();
  EXPECT_GT(statistics.refusals, 0);
  EXPECT_GT(statistics.moved_back_bytes, 0);
  EXPECT_EQ(statistics.reserved_bytes.all.current, 0);
  EXPECT_EQ(statistics.spilled_bytes.all.current, 0);
  EXPECT_EQ(driver_.page_count(Place::kDevice) + driver_.page_count(Place::kHost) + driver_.event_count(), 0);
}

TEST_F(SpillTest, ThreadsNeverHoldTheSameBlock) {
  std::mutex mutex;
  std::set<Address> held;
  const auto work = [&](Stream stream) {
    for (int step = 0; step < 3000; ++step) {
      const Address address = allocator_.allocate(step % 2 == 0 ? 512 : (step % 3 + 2) * kPageBytes, stream);
      std::unique_lock lock(mutex);
      EXPECT_TRUE(held.insert(address).second);
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
      held.erase(address);
      lock.unlock();
      allocator_.free(address);
    }
  };
  std::vector<std::thread> threads;
  for (Stream stream : {kMain, kMain, kSide, kSide}) threads.emplace_back(work, stream);
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(allocator_.statistics().blocks.all.freed, 12000);
  EXPECT_EQ(allocator_.statistics().active_bytes.all.current, 0);
}

}  // namespace
}  // namespace headrace::spill
