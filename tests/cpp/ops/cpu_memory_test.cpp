// The CPU's arena, and how it learns what the machine can give.
#ifdef HEADRACE_WITH_CPU

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "backends/cpu/arena.h"
#include "core/error.h"
#include "os/available_memory.h"

namespace headrace::testing {
namespace {

constexpr int64_t kMebibyte = 1 << 20;

bool is_resident(std::byte* page) {
  unsigned char state = 0;
  return mincore(page, 1, &state) == 0 && (state & 1) != 0;
}

TEST(CpuArena, KeepsItsBaseAndHandsPagesBack) {
  const std::unique_ptr<Arena> arena = cpu::make_arena();
  std::byte* const base = arena->base();
  arena->resize(16 * kMebibyte);
  std::memset(base, 1, 16 * kMebibyte);
  ASSERT_TRUE(is_resident(base + 8 * kMebibyte));
  arena->resize(kMebibyte);
  EXPECT_FALSE(is_resident(base + 8 * kMebibyte));
  EXPECT_EQ(arena->base(), base);
}

TEST(CpuArena, SaysHowMuchItNeeds) {
  EXPECT_THAT(
      [] { cpu::make_arena()->resize(1'000'000'000 * kMebibyte); },
      ::testing::ThrowsMessage<OutOfMemoryError>(::testing::ContainsRegex("needs 1000000000 MiB.*give [0-9]+ MiB")));
}

class CpuAvailableMemory : public ::testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   500 kB\nSwapFree: 100 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }
  int64_t available_bytes() const { return os::available_memory_bytes(root_); }

 private:
  std::filesystem::path root_ = ::testing::TempDir() + "headrace_memory_" + std::to_string(getpid());
};

TEST_F(CpuAvailableMemory, IsTheMachinesWithoutALimit) {
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(available_bytes(), 600 * 1024);
}

TEST_F(CpuAvailableMemory, ObeysAnEnclosingGroupAndCountsItsCacheAsFree) {
  write("proc/self/cgroup", "0::/outer/inner\n");
  write("sys/fs/cgroup/outer/inner/memory.max", "max\n");
  write("sys/fs/cgroup/outer/memory.max", "9000\n");
  write("sys/fs/cgroup/outer/memory.current", "8000\n");
  write("sys/fs/cgroup/outer/memory.stat", "anon 7680\ninactive_file 300\nactive_file 20\n");
  EXPECT_EQ(available_bytes(), 1320);
}

// In a container, the group named is often missing, and its files lie at the top instead.
TEST_F(CpuAvailableMemory, ReadsTheOlderControlGroups) {
  write("proc/self/cgroup", "5:pids:/other\n4:memory:/docker/name\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "8000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 300\n");
  EXPECT_EQ(available_bytes(), 1300);
}

}  // namespace
}  // namespace headrace::testing

#endif
