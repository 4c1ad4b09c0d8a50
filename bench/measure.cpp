#include "measure.h"

#include <algorithm>
#include <array>
#include <map>

#include "runtime/executable.h"
#include "support/host_tensor.h"

namespace headrace::bench {
namespace {

constexpr double kRoundSeconds = 0.004;
constexpr int kMaxRepeats = 500;

// Tensors repeat this block. Zeros would draw less power, and so run faster, than real data does.
std::span<const std::byte> random_block(DType dtype) {
  constexpr int64_t kElements = 262'147;  // A prime, so that rows differ.
  static std::map<DType, std::vector<std::byte>> blocks;
  std::vector<std::byte>& block = blocks[dtype];
  if (block.empty()) {
    const TensorType type{dtype, {kElements}};
    const testing::HostTensor values =
        is_float(dtype) ? testing::random_normal(type, /*seed=*/1) : testing::random_uniform(type, /*seed=*/1, 0, 2);
    block.resize(type.bytes());
    for (int64_t i = 0; i < kElements; ++i) testing::encode(dtype, values.values[i], &block[i * size_bytes(dtype)]);
  }
  return block;
}

// Places the tensors one after another in `arena`, filled with random values.
std::vector<void*> place(Backend& backend, Arena& arena, const std::vector<Layout>& layouts) {
  const auto padded_bytes = [](const Layout& layout) { return round_up(layout.span_bytes(), kBufferAlignmentBytes); };
  int64_t total_bytes = 0;
  for (const Layout& layout : layouts) total_bytes += padded_bytes(layout);
  std::vector<void*> addresses;
  backend.submit({}, [&] {
    arena.resize(total_bytes);
    std::byte* next = arena.base();
    for (const Layout& layout : layouts) {
      const std::span<const std::byte> block = random_block(layout.dtype);
      for (int64_t done = 0; done < layout.span_bytes(); done += std::ssize(block)) {
        backend.upload({}, block.first(std::min(std::ssize(block), layout.span_bytes() - done)), next + done);
      }
      addresses.push_back(next);
      next += padded_bytes(layout);
    }
  });
  return addresses;
}

double total_seconds(const std::vector<StepTime>& steps) {
  double seconds = 0;
  for (const StepTime& step : steps) seconds += step.seconds;
  return seconds;
}

}  // namespace

Measurement measure(const std::shared_ptr<Device>& device, const Case& one) {
  Graph graph;
  std::vector<Value> operands;
  std::vector<Layout> layouts;
  for (const std::optional<Layout>& layout : one.operands) {
    operands.push_back(layout ? graph.add_input(*layout, /*stable=*/true) : kNoValue);
    if (layout) layouts.push_back(*layout);
  }
  const Value result = graph.add(one.op, operands);
  graph.add_output(result);
  layouts.push_back(Layout::row_major(graph.type(result)));

  const std::unique_ptr<Arena> arena = device->backend().make_arena();
  const std::vector<void*> addresses = place(device->backend(), *arena, layouts);
  const std::vector<const void*> inputs(addresses.begin(), addresses.end() - 1);
  const RunArguments arguments{.inputs = inputs, .outputs = std::span(addresses).last(1)};

  Executable executable(device, std::move(graph));
  const double estimate = total_seconds(executable.profile(arguments, /*repeats=*/2));
  const int repeats = static_cast<int>(std::clamp<double>(kRoundSeconds / estimate, 1, kMaxRepeats));
  std::array<double, 3> rounds{};
  for (double& seconds : rounds) seconds = total_seconds(executable.profile(arguments, repeats));
  std::ranges::sort(rounds);

  Measurement measurement{.seconds = rounds[rounds.size() / 2]};
  for (const std::string_view name : executable.kernel_names()) {
    measurement.kernels.append(measurement.kernels.empty() ? "" : " + ").append(name);
  }
  for (const Layout& layout : layouts) measurement.bytes += std::min(layout.type().bytes(), layout.span_bytes());
  return measurement;
}

}  // namespace headrace::bench
