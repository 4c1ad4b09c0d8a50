// A Vulkan device of the test's own, with limits forced or some of the driver's functions replaced.
#pragma once

#include "backends/vulkan/driver/context.h"
#include "backends/vulkan/vulkan_backend.h"
#include "core/error.h"
#include "support/op_test.h"

namespace headrace::testing {

class VulkanTest : public OpTest {
 protected:
  void SetUp() override {
    OpTest::SetUp();
    if (!IsSkipped() && !HasFatalFailure()) api_ = vulkan::load_api();
  }

  void open(std::string_view limits = {}) {
    context_ = open_vulkan(0, limits, &api_);
    own_ = std::make_shared<Device>(make_vulkan_backend(context_), make_vulkan_pager(context_));
  }

  // Runs it once, and returns its first output.
  HostTensor run(const GraphCase& test) {
    Backend& backend = own_->backend();
    const Graph& graph = test.graph;
    std::vector<std::unique_ptr<Pages>> memory;
    const auto place = [&](int64_t bytes) {
      return memory.emplace_back(own_->pager()->allocate(bytes, Place::kDevice))->address();
    };
    std::vector<const void*> inputs;
    for (const HostTensor& input : test.inputs) {
      std::vector<std::byte> bytes(input.type.bytes());
      for (size_t i = 0; i < input.values.size(); ++i) encode(DType::kFloat32, input.values[i], &bytes[4 * i]);
      std::byte* const address = place(std::ssize(bytes));
      backend.upload({}, bytes, address);
      inputs.push_back(address);
    }
    std::vector<void*> outputs;
    for (const Output& output : graph.outputs()) outputs.push_back(place(graph.type(output.value).bytes()));
    Executable executable(own_, graph);
    backend.synchronize({});
    const vulkan::StreamCounts before = context_->stream.counts();
    executable.run({.inputs = inputs, .outputs = outputs});
    const vulkan::StreamCounts& after = context_->stream.counts();
    counts_ = {after.dispatches - before.dispatches, after.barriers - before.barriers,
               after.submissions - before.submissions};
    const TensorType& type = graph.type(graph.outputs()[0].value);
    std::vector<float> values(type.elements());
    backend.download({}, outputs[0], std::as_writable_bytes(std::span(values)));
    return {type, {values.begin(), values.end()}};
  }

  void expect_right(const GraphCase& test) {
    EXPECT_TRUE(is_close(run(test), evaluate(test.graph, test.inputs)[0], usual_tolerance(DType::kFloat32)));
  }

  GraphCase softmax() { return single_op_case(Softmax{}, {normal({40, 64})}); }

  vulkan::Api api_;
  std::shared_ptr<vulkan::Context> context_;
  std::shared_ptr<Device> own_;
  vulkan::StreamCounts counts_;  // Of the last run.
};

template <class Error>
auto throws(const std::string& text) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(text));
}

}  // namespace headrace::testing
