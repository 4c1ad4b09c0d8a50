#include <numeric>

#include "core/error.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

class BackendTest : public OpTest {
 protected:
  void expect_round_trip(std::byte* address, int64_t bytes) const {
    std::vector<uint8_t> sent(bytes);
    std::iota(sent.begin(), sent.end(), static_cast<uint8_t>(bytes));
    const std::vector<uint8_t> kept = sent;
    backend().upload({}, std::as_bytes(std::span(sent)), address);
    std::fill(sent.begin(), sent.end(), 0);
    backend().download({}, address, std::as_writable_bytes(std::span(sent)));
    EXPECT_TRUE(sent == kept) << bytes << " bytes";
  }
};
HEADRACE_TEST_EVERY_BACKEND(BackendTest);

constexpr int64_t kMebibyte = 1 << 20;

TEST_P(BackendTest, ArenaGrowsAndShrinksWithLittleSlack) {
  const std::unique_ptr<Arena> arena = backend().make_arena();
  for (const int64_t bytes :
       {int64_t{1000}, 100 * kMebibyte + 1, 300 * kMebibyte, 5 * kMebibyte, int64_t{0}, kMebibyte}) {
    arena->resize(bytes);
    ASSERT_GE(arena->size_bytes(), bytes);
    EXPECT_LE(arena->size_bytes(), bytes + 32 * kMebibyte);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(arena->base()) % kBufferAlignmentBytes, 0U);
    if (bytes > 0) expect_round_trip(arena->base() + bytes - 1000, 1000);
  }
}

TEST_P(BackendTest, ArenaWorksAfterRunningOutOfMemory) {
  const std::unique_ptr<Arena> arena = backend().make_arena();
  EXPECT_THROW(arena->resize(int64_t{1} << 50), OutOfMemoryError);
  arena->resize(kMebibyte);
  expect_round_trip(arena->base(), kMebibyte);
}

TEST_P(BackendTest, UploadsAreDoneWithTheirSourceOnReturn) {
  const std::unique_ptr<Arena> arena = backend().make_arena();
  arena->resize(4 * kMebibyte);
  for (const int64_t bytes : {1, 8, 255, 1024, 1025, 4097, 3'000'001}) expect_round_trip(arena->base() + 1, bytes);
}

TEST_P(BackendTest, WorksAfterSubmittedWorkThrows) {
  const auto fail = [](Queue /*queue*/) { throw Error("cancelled"); };
  EXPECT_THROW(backend().submit({}, [&] { fail({}); }), Error);
  if (backend().capabilities().records) {
    EXPECT_THROW(backend().submit({}, [&] { backend().record(fail); }), Error);
  }
  check(Softmax{}, {normal({3, 40})});
}

// Each kernel reads what the one before it wrote, and buffers are reused, so one that started early would show.
TEST_P(BackendTest, LongChainOfKernelsRunsInOrder) {
  GraphCase test;
  Value x = test.add_input(normal({2, 300, 64}));
  for (int layer = 0; layer < 10; ++layer) {
    x = test.graph.add(GroupNorm{.groups = 4, .activation = Activation::kSilu}, {x, kNoValue, kNoValue});
    x = test.graph.add(Reshape{.shape = {600, 64}}, {x});
    x = test.graph.add(LayerNorm{}, {x, test.add_input(normal({64}, 1, 0.1)), kNoValue});
    x = test.graph.add(Reshape{.shape = {2, 300, 64}}, {x});
  }
  test.graph.add_output(x);
  const RunResult run = run_graph(device(), test);
  EXPECT_TRUE(is_close(run.outputs[0], evaluate(test.graph, test.inputs)[0], usual_tolerance(dtype())));
  EXPECT_EQ(run.replays > 0, backend().capabilities().records);
}

}  // namespace
}  // namespace headrace::testing
