#include "vulkan_test.h"

namespace headrace::testing {
namespace {

class VulkanFailureTest : public VulkanTest {
 protected:
  void TearDown() override { is_failing = false; }

  static inline bool is_failing = false;

  // The function gives `kResult` while `is_failing` is set.
  template <auto kFunction, VkResult kResult>
  void sabotage() {
    api_.*kFunction = [](auto... arguments) {
      return is_failing ? kResult : (vulkan::load_api().*kFunction)(arguments...);
    };
  }

  void expect_lasting_failure(const std::string& text) {
    open();
    expect_right(softmax());
    is_failing = true;
    EXPECT_THAT([&] { run(softmax()); }, throws<DeviceError>(text));
    is_failing = false;
    EXPECT_THAT([&] { run(softmax()); }, throws<DeviceError>(text)) << "Nobody knows what has run.";
  }
};
HEADRACE_TEST_ON(VulkanFailureTest, {"vulkan"}, {DType::kFloat32});

TEST_P(VulkanFailureTest, DeviceLostInASubmission) {
  sabotage<&vulkan::Api::QueueSubmit, VK_ERROR_DEVICE_LOST>();
  expect_lasting_failure("device was lost (vkQueueSubmit");
}

TEST_P(VulkanFailureTest, DeviceLostInAWait) {
  api_.WaitSemaphores = [](auto... arguments) {
    const VkResult result = vulkan::load_api().WaitSemaphores(arguments...);
    return is_failing && result == VK_SUCCESS ? VK_ERROR_DEVICE_LOST : result;
  };
  expect_lasting_failure("device was lost (vkWaitSemaphores");
}

TEST_P(VulkanFailureTest, DeviceThatNeverFinishes) {
  api_.WaitSemaphores = [](auto... arguments) {
    const VkResult result = vulkan::load_api().WaitSemaphores(arguments...);
    return is_failing ? VK_TIMEOUT : result;
  };
  expect_lasting_failure("taken as hung");
}

TEST_P(VulkanFailureTest, FailedAllocationIsNamedAndTheNextWorks) {
  sabotage<&vulkan::Api::AllocateMemory, VK_ERROR_OUT_OF_DEVICE_MEMORY>();
  open();
  is_failing = true;
  EXPECT_THAT([&] { run(softmax()); }, throws<OutOfMemoryError>("vkAllocateMemory of 1 MiB"));
  is_failing = false;
  expect_right(softmax());
}

TEST_P(VulkanFailureTest, FailedPipelineIsNamedAndTheNextWorks) {
  sabotage<&vulkan::Api::CreateComputePipelines, VK_ERROR_INITIALIZATION_FAILED>();
  open();
  is_failing = true;
  EXPECT_THAT([&] { run(softmax()); }, throws<DeviceError>("for the shader softmax"));
  is_failing = false;
  expect_right(softmax());
}

TEST_P(VulkanFailureTest, MissingFeatureIsNamed) {
  api_.GetPhysicalDeviceFeatures2 = [](VkPhysicalDevice device, VkPhysicalDeviceFeatures2* features) {
    vulkan::load_api().GetPhysicalDeviceFeatures2(device, features);
    features->features.shaderInt64 = VK_FALSE;
  };
  EXPECT_THAT([&] { open(); }, throws<DeviceError>("it lacks shaderInt64"));
}

TEST_P(VulkanFailureTest, OldDriverIsNamed) {
  api_.GetPhysicalDeviceProperties = [](VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
    vulkan::load_api().GetPhysicalDeviceProperties(device, properties);
    properties->apiVersion = VK_API_VERSION_1_2;
  };
  EXPECT_THAT([&] { open(); }, throws<DeviceError>("Vulkan 1.2, not 1.3"));
}

TEST_P(VulkanFailureTest, MissingFloat64IsNamed) {
  open("float64=0");
  const HostTensor x = uniform(DType::kFloat64, {4}, 0, 1);
  const Elementwise negate{.result = x.type, .domain = Domain::kDouble, .program = {{Opcode::kNeg, {0}}}};
  EXPECT_THAT([&] { Executable(own_, single_op_case(negate, {x}).graph); }, throws<DeviceError>("shaderFloat64"));
}

TEST_P(VulkanFailureTest, BadLimitsAreRefused) {
  for (const char* limits : {"lanes=7", "shared=100", "colour=1", "groups", "groups=x"}) {
    EXPECT_THAT([&] { open(limits); }, throws<DeviceError>("HEADRACE_VULKAN_LIMITS cannot hold"));
  }
}

}  // namespace
}  // namespace headrace::testing
