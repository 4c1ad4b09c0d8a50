// Seeded random networks, sizes and budgets, against the unfused and unsplit graph in float64.
// HEADRACE_RANDOM_NETWORKS sets how many there are.
#include "engine/random_network.h"

#include <cstdlib>
#include <thread>

#include "backends/registry.h"
#include "core/error.h"
#include "engine/budgeted.h"
#include "engine/fake_gpu.h"
#include "engine/on_host.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

uint32_t network_count() {
  const char* const text = std::getenv("HEADRACE_RANDOM_NETWORKS");
  return text != nullptr ? std::stoul(text) : 60;
}

class RandomNetworkTest : public OpTest {};

TEST_P(RandomNetworkTest, IsRightWithinAnyLimitOnWorkingMemory) {
  uint32_t split_networks = 0;
  for (uint32_t seed = 0; seed < network_count() && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    RandomNetwork network(seed);
    const std::vector<HostTensor> expected = evaluate(network.graph, network.inputs);
    const int64_t whole_bytes = Executable(device(), network.graph).arena_bytes();
    const int64_t least_bytes = Executable(device(), network.graph, 1).arena_bytes();
    ASSERT_LE(least_bytes, whole_bytes);
    for (const int64_t limit_bytes : {whole_bytes, network.between(least_bytes, whole_bytes), least_bytes}) {
      SCOPED_TRACE(std::to_string(limit_bytes) + " of " + std::to_string(whole_bytes) + " bytes");
      const RunResult run = run_graph(device(), network, limit_bytes);
      EXPECT_LE(run.arena_bytes, limit_bytes);
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(is_close(run.outputs[i], expected[i], kFidelityBound)) << to_string(network.graph);
      }
    }
    split_networks += least_bytes < whole_bytes;
  }
  EXPECT_GE(split_networks, network_count() / 3);
}

HEADRACE_TEST_EVERY_BACKEND(RandomNetworkTest);

#ifdef HEADRACE_WITH_CPU

// Each plans, grows the one arena, runs and gives the arena up again, while the others do.
TEST(RandomNetworkOnThreads, ShareOneDevice) {
  constexpr uint32_t kThreads = 3, kNetworksEach = 4;
  const std::shared_ptr<Device> device = open_device("cpu");
  std::vector<std::jthread> threads;
  for (uint32_t thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&device, thread] {
      for (uint32_t seed = thread * kNetworksEach; seed < (thread + 1) * kNetworksEach; ++seed) {
        const RandomNetwork network(seed);
        const std::vector<HostTensor> expected = evaluate(network.graph, network.inputs);
        std::vector<std::vector<std::byte>> inputs;
        std::vector<const void*> addresses;
        for (const HostTensor& input : network.inputs) addresses.push_back(inputs.emplace_back(bytes_of(input)).data());
        Executable executable(device, network.graph);
        for (int run = 0; run < 3; ++run) run_on_host(executable, network, addresses, expected);
        device->give_back_host_memory();
      }
    });
  }
}

// From a budget that holds everything, downwards, until one is refused.
TEST(RandomNetworkOnACard, IsRightOrRefusedWithinAnyBudget) {
  constexpr int64_t kLeastKeptBytes = 9 * FakeCard::kPageBytes;
  uint32_t refusals = 0, streamed = 0, stored = 0, split = 0;
  for (uint32_t seed = 0; seed < network_count() / 2 && !HasFailure(); ++seed) {
    RandomNetwork network(seed);
    int64_t limit_bytes = Executable(open_device("cpu"), network.graph).arena_bytes();
    for (const HostTensor& input : network.inputs) limit_bytes += input.type.bytes();
    for (; limit_bytes >= kLeastKeptBytes; limit_bytes = limit_bytes * network.between(45, 80) / 100) {
      SCOPED_TRACE("seed " + std::to_string(seed) + " in " + std::to_string(limit_bytes) + " bytes");
      FakeCard card{.moves_pages = seed % 4 != 0};
      const auto budget = std::make_shared<Budget>(make_fake_gpu(card), limit_bytes);
      try {
        Budgeted model(*budget, network);
        const Executable& executable = model.run();
        EXPECT_LE(executable.held_bytes(), limit_bytes);
        EXPECT_LE(card.peak_device_bytes, limit_bytes);
        streamed += executable.streamed_bytes() > 0;
        stored += executable.stored_bytes() > 0;
        split += executable.split_ops() > 0;
      } catch (const OutOfMemoryError&) {
        EXPECT_LE(card.peak_device_bytes, limit_bytes);
        ++refusals;
        break;
      }
    }
  }
  for (const uint32_t count : {refusals, streamed, stored, split}) EXPECT_GE(count, network_count() / 20);
}

#endif

}  // namespace
}  // namespace headrace::testing
