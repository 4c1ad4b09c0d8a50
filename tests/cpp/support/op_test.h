// The fixture of the op suite. A test names an op and its operands; the fixture tries every way they can lie in memory.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>

#include "support/reference.h"
#include "support/run.h"

namespace headrace::testing {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr std::nullopt_t kAbsent = std::nullopt;
inline constexpr std::array kComputeFloats{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr std::array kAllDTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64,
                                       DType::kInt64,   DType::kInt32,   DType::kBool};
inline constexpr std::array kActivations{Activation::kRelu, Activation::kSilu, Activation::kGelu,
                                         Activation::kGeluTanh};

// A tolerance that asks for the reference's value, rounded to the result's dtype.
constexpr double kExact = 0;
// The relative L2 error allowed to an op that sums in float32.
// In 16 bits the final rounding dominates: at most half an epsilon, which leaves as much again for one rounded
// intermediate (attention's probabilities, a folded weight). In float32, a sum of n terms errs by about
// sqrt(n) * 2^-24, which is 1e-5 for the 23,000 terms of the deepest convolution in Stable Diffusion.
double usual_tolerance(DType dtype);

// The same NaNs and infinities, a relative L2 error within `tolerance`, and no single element far outside it.
::testing::AssertionResult is_close(const HostTensor& actual, const HostTensor& expected, double tolerance);

struct Target {
  std::string device;
  DType dtype = DType::kFloat32;
};

std::ostream& operator<<(std::ostream& stream, const Target& target);
std::vector<Target> targets(const std::vector<std::string>& devices, const std::vector<DType>& dtypes);

// Skips if the device cannot be opened, except that HEADRACE_REQUIRE_CUDA=1 or _VULKAN=1 makes that a failure.
class OpTest : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  static DType dtype() { return GetParam().dtype; }
  const std::shared_ptr<Device>& device() const { return device_; }
  Backend& backend() const { return device_->backend(); }

  // Each call gives new values, the same in every run of the test.
  HostTensor normal(const Shape& shape, double mean = 0, double deviation = 1);
  HostTensor uniform(DType type, const Shape& shape, double low, double high);
  // [out, ...], scaled so that its product with unit values has unit values.
  HostTensor unit_weight(const Shape& shape);

  // Compares with the reference: as a graph of one op, which must become one kernel named after the op, and as that
  // kernel alone on dense, sliced, cropped and unaligned tensors and in place. Returns the graph's kernel.
  std::string check(const Op& op, const Operands& operands, std::optional<double> tolerance = {}) const;
  // The second half of check(), for ops or results that a graph cannot ask for. Returns the dense kernel.
  std::string check_kernel(const Op& op, const Operands& operands, std::optional<double> tolerance = {},
                           const std::optional<Axes>& result_order = {}) const;
  // Compares every output with the reference. Returns the kernels.
  std::vector<std::string> check_graph(const GraphCase& graph_case, double tolerance) const;
  // The kernel that row-major operands of these shapes would get; {} leaves one out. Nothing runs.
  std::string kernel_for(const Op& op, const std::vector<Shape>& shapes) const;

 private:
  std::shared_ptr<Device> device_;
  uint64_t seed_ = 0;
};

}  // namespace headrace::testing

// Runs the TEST_Ps of `Suite`, a class derived from OpTest, as Suite.Test/cuda_float16 and so on.
#define HEADRACE_TEST_ON(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(targets(__VA_ARGS__)), ::testing::PrintToStringParamName())
#define HEADRACE_TEST_EVERY_BACKEND(Suite) HEADRACE_TEST_ON(Suite, {"cpu", "cuda", "vulkan"}, {DType::kFloat32})
#define HEADRACE_TEST_EVERY_FLOAT(Suite) \
  HEADRACE_TEST_ON(Suite, {"cpu", "cuda", "vulkan"}, {kComputeFloats.begin(), kComputeFloats.end()})
