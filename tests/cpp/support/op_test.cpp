#include "support/op_test.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdlib>

#include "backends/registry.h"
#include "core/error.h"

namespace headrace::testing {
namespace {

// Rounding errors are near Gaussian, so among millions the largest is under six times the typical one.
constexpr double kLargestElementFactor = 6;
// Larger cases are there for tiling, and would only repeat what the small ones show of alignment.
constexpr int64_t kMostElementsForEachAlignment = 50'000;

std::string describe(const Op& op, const Operands& operands) {
  std::string text = to_string(op);
  for (const std::optional<Operand>& operand : operands)
    text += " " + (operand ? to_string(operand->tensor.type) : "-");
  return text;
}

Placement changed(Placement placement, std::string name, const Operands& operands, bool weights_too,
                  const std::function<Layout(const Layout&)>& change) {
  placement.name = std::move(name);
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::optional<Operand>& operand = operands[i];
    if (operand && (weights_too || !operand->is_weight)) placement.operands[i] = change(operand->layout);
  }
  placement.result = change(placement.result);
  return placement;
}

// A kernel that checks the alignment of all its operands but one passes every test in which all are unaligned.
void add_single_misalignments(const Placement& dense, std::vector<Placement>& placements) {
  for (size_t i = 0; i <= dense.operands.size(); ++i) {
    for (const bool by_strides : {false, true}) {
      Placement placement = dense;
      Layout* layout = &placement.result;
      if (i < dense.operands.size()) {
        std::optional<Layout>& operand = placement.operands[i];
        if (!operand) continue;
        layout = &*operand;
      }
      if (by_strides && layout->rank() < 2) continue;
      *layout = by_strides ? with_odd_strides(*layout) : unaligned(*layout);
      placement.name = fmt::format("tensor {} {}", i, by_strides ? "with odd strides" : "unaligned");
      placements.push_back(std::move(placement));
    }
  }
}

std::vector<Placement> placements_of(const Op& op, const Operands& operands, const Layout& result) {
  Placement dense{.name = "dense", .result = result};
  int64_t elements = result.elements();
  for (const std::optional<Operand>& operand : operands) {
    dense.operands.push_back(operand ? std::optional(operand->layout) : std::nullopt);
    elements += operand ? operand->layout.elements() : 0;
  }
  std::vector<Placement> placements{dense, changed(dense, "sliced", operands, false, sliced)};
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!may_overwrite(op, i) || dense.operands[i] != result) continue;
    placements.push_back({"in place", dense.operands, result, i});
    break;
  }
  placements.push_back(changed(dense, "cropped", operands, false, cropped));
  placements.push_back(changed(dense, "unaligned", operands, true,
                               [](const Layout& layout) { return unaligned(with_odd_strides(layout)); }));
  if (elements <= kMostElementsForEachAlignment) add_single_misalignments(dense, placements);
  return placements;
}

std::string check_placements(Backend& backend, const Op& op, const Operands& operands, const HostTensor& expected,
                             const Layout& result, double tolerance) {
  std::string dense_kernel;
  for (const Placement& placement : placements_of(op, operands, result)) {
    SCOPED_TRACE(placement.name);
    const RunResult run = run_kernel(backend, op, operands, placement, /*replay=*/dense_kernel.empty());
    if (dense_kernel.empty()) dense_kernel = run.kernels[0];
    EXPECT_THAT(run.kernels[0], ::testing::StartsWith(std::string(name_of(op))));
    const ::testing::AssertionResult close = is_close(run.outputs[0], expected, tolerance);
    EXPECT_TRUE(close) << run.kernels[0];
    if (!close) break;
  }
  return dense_kernel;
}

std::string worst_element(const HostTensor& actual, const HostTensor& expected) {
  int64_t worst = 0;
  double largest = 0;
  for (int64_t i = 0; i < std::ssize(expected.values); ++i) {
    const double got = actual.values[i];
    const double wanted = expected.values[i];
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    const double error = std::isnan(got - wanted) ? kInf : std::abs(got - wanted);
    if (error > largest) std::tie(worst, largest) = std::pair(i, error);
  }
  Shape position = row_major_strides(expected.type.shape);
  for (size_t axis = 0; axis < position.size(); ++axis)
    position[axis] = worst / position[axis] % expected.type.shape[axis];
  return fmt::format("at {}, {} should be {}", to_string(position), actual.values[worst], expected.values[worst]);
}

}  // namespace

double usual_tolerance(DType dtype) {
  if (!is_float(dtype)) return kExact;
  return size_bytes(dtype) == 2 ? epsilon(dtype) : 1e-5;
}

::testing::AssertionResult is_close(const HostTensor& actual, const HostTensor& expected, double tolerance) {
  if (actual.type != expected.type) {
    return ::testing::AssertionFailure() << to_string(actual.type) << " should be " << to_string(expected.type);
  }
  const HostTensor rounded = tolerance == kExact ? make_tensor(expected.type, expected.values) : HostTensor{};
  const HostTensor& wanted = tolerance == kExact ? rounded : expected;
  const double overall = relative_l2_error(actual, wanted);
  const double largest = largest_element_error(actual, wanted);
  if (overall <= tolerance && largest <= kLargestElementFactor * tolerance) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << fmt::format("error {:.3g}, largest {:.3g}, tolerance {:.3g}; {}", overall,
                                                      largest, tolerance, worst_element(actual, wanted));
}

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  return stream << target.device << "_" << name_of(target.dtype);
}

std::vector<Target> targets(const std::vector<std::string>& devices, const std::vector<DType>& dtypes) {
  std::vector<Target> result;
  for (const std::string& device : devices) {
    for (const DType dtype : dtypes) result.push_back({device, dtype});
  }
  return result;
}

void OpTest::SetUp() {
  try {
    device_ = open_device(GetParam().device);
  } catch (const DeviceError& error) {
    const char* required =
        std::getenv(GetParam().device == "cuda" ? "HEADRACE_REQUIRE_CUDA" : "HEADRACE_REQUIRE_VULKAN");
    if (GetParam().device != "cpu" && required != nullptr && std::string_view(required) == "1") FAIL() << error.what();
    GTEST_SKIP() << error.what();
  }
}

HostTensor OpTest::normal(const Shape& shape, double mean, double deviation) {
  return random_normal({dtype(), shape}, ++seed_, mean, deviation);
}

HostTensor OpTest::uniform(DType type, const Shape& shape, double low, double high) {
  return random_uniform({type, shape}, ++seed_, low, high);
}

HostTensor OpTest::unit_weight(const Shape& shape) {
  const int64_t depth = element_count(shape) / shape[0];
  return normal(shape, 0, 1 / std::sqrt(static_cast<double>(depth)));
}

std::string OpTest::check(const Op& op, const Operands& operands, std::optional<double> tolerance) const {
  SCOPED_TRACE(describe(op, operands));
  const HostTensor expected = expected_result(op, operands);
  const double allowed = tolerance.value_or(usual_tolerance(expected.type.dtype));
  check_placements(backend(), op, operands, expected, Layout::row_major(expected.type), allowed);

  const RunResult run = run_graph(device_, single_op_case(op, operands));
  EXPECT_TRUE(is_close(run.outputs[0], expected, allowed)) << "as a graph";
  const std::optional<Operand> none;
  const std::optional<Operand>& weight = std::holds_alternative<Conv2d>(op) ? operands[Conv2d::kWeight] : none;
  // A convolution with one tap may become a product.
  const bool one_tap = weight && weight->layout.shape[2] * weight->layout.shape[3] == 1;
  EXPECT_THAT(
      run.kernels,
      ::testing::ElementsAre(::testing::ContainsRegex(fmt::format("^({}{})", name_of(op), one_tap ? "|linear" : ""))));
  return run.kernels.empty() ? "" : run.kernels[0];
}

std::string OpTest::check_kernel(const Op& op, const Operands& operands, std::optional<double> tolerance,
                                 const std::optional<Axes>& result_order) const {
  SCOPED_TRACE(describe(op, operands));
  const HostTensor expected = expected_result(op, operands);
  Layout result = Layout::row_major(expected.type);
  if (result_order) result.strides = dense_strides(result.shape, *result_order);
  return check_placements(backend(), op, operands, expected, result, tolerance.value_or(usual_tolerance(result.dtype)));
}

std::vector<std::string> OpTest::check_graph(const GraphCase& graph_case, double tolerance) const {
  const RunResult run = run_graph(device_, graph_case);
  const std::vector<HostTensor> expected = evaluate(graph_case.graph, graph_case.inputs, graph_case.numbers);
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(is_close(run.outputs[i], expected[i], tolerance)) << "output " << i << " of\n"
                                                                  << to_string(graph_case.graph);
  }
  return run.kernels;
}

std::string OpTest::kernel_for(const Op& op, const std::vector<Shape>& shapes) const {
  Graph graph;
  std::vector<Value> values;
  std::vector<std::optional<Layout>> layouts;
  for (const Shape& shape : shapes) {
    const Layout layout = Layout::row_major({dtype(), shape});
    values.push_back(shape.empty() ? kNoValue : graph.add_input(layout));
    layouts.push_back(shape.empty() ? std::nullopt : std::optional(layout));
  }
  const Value result = graph.add(op, values);
  return std::string(backend().prepare({op, layouts, Layout::row_major(graph.type(result))})->name());
}

}  // namespace headrace::testing
