#include "spill/hip_driver.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/error.h"
#include "fake_hip.h"
#include "spill/allocator.h"

namespace headrace::spill {
namespace {

#if __has_include(<hip/hip_runtime_api.h>)
using ::testing::HasSubstr;

constexpr int64_t kCardPages = 4;

class HipDriverTest : public ::testing::Test {
 protected:
  static std::unique_ptr<Driver> open() { return open_hip_driver(os::Library::of_process(), FakeHip::kDevice); }

  void expect_refusal(const std::string& reason) {
    EXPECT_THAT(open, ::testing::ThrowsMessage<DeviceError>(HasSubstr(reason)));
    expect_no_trace();
  }

  void expect_no_trace() const {
    EXPECT_EQ(hip_.card.page_count(Place::kDevice) + hip_.card.page_count(Place::kHost), 0);
    EXPECT_EQ(hip_.card.region_count(), 0);
    EXPECT_EQ(hip_.current_device, 0);
    EXPECT_EQ(hip_.last_error, 0);
  }

  FakeHip hip_{kCardPages * kPageBytes + PageTable::kHeadroomBytes};
};

TEST_F(HipDriverTest, TensorsSpillAndMoveBackWithTheirValues) {
  const std::unique_ptr<Driver> driver = open();
  expect_no_trace();
  HostBudget host([] { return int64_t{64} << 30; });
  host.set_limit(8 * kPageBytes);
  Allocator allocator(FakeHip::kDevice, *driver, host, {});
  const Address first = allocator.allocate(kCardPages * kPageBytes, nullptr);
  const Range second{allocator.allocate(2 * kPageBytes, nullptr), 2 * kPageBytes};
  hip_.card.write(second, 7);
  EXPECT_EQ(hip_.card.pages_behind(second, Place::kHost), 2);
  allocator.free(first);
  allocator.empty_cache();
  allocator.rebalance();
  EXPECT_EQ(hip_.card.pages_behind(second, Place::kDevice), 2);
  EXPECT_TRUE(hip_.card.holds(second, 7));
}

TEST_F(HipDriverTest, ExpectedFailuresLeaveNoErrorForPyTorchToFind) {
  const std::unique_ptr<Driver> driver = open();
  hip_.card.is_card_taken = true;
  EXPECT_FALSE(driver->create_page(Place::kDevice));
  const Event event = driver->record_event(nullptr);
  EXPECT_FALSE(driver->is_reached(event));
  driver->synchronize();
  EXPECT_TRUE(driver->is_reached(event));
  driver->destroy_event(event);
  expect_no_trace();
}

TEST_F(HipDriverTest, RefusesAReleaseWithoutHostPages) {
  hip_.refuses_host_pages = true;
  expect_refusal("hipMemCreate failed: invalid argument");
}

TEST_F(HipDriverTest, RefusesAReleaseWhoseHostPagesAreOnTheCard) {
  hip_.puts_host_pages_on_card = true;
  expect_refusal("gives the card's memory");
}

TEST_F(HipDriverTest, RefusesAReleaseThatKeepsAnOldPage) {
  hip_.keeps_old_pages = true;
  expect_refusal("goes on using a page");
}
#else
TEST(HipDriverTest, NeedsHeaders) { GTEST_SKIP() << "HIP's headers were not found; they come with Triton."; }
#endif

}  // namespace
}  // namespace headrace::spill
