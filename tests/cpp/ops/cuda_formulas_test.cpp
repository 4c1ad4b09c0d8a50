// The elementwise programs that have CUDA kernels of their own, as the gradient rules and the passes spell them.
#ifdef HEADRACE_WITH_CUDA

#include "backends/cuda/elementwise/known_formulas.h"
#include "gradients/slopes.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

using build::Term;
using enum Opcode;

const Shape kShape{37, 136};

// On three operands, of which those that `write` does not read are dropped.
template <class Write>
Elementwise written(DType dtype, Write write) {
  Graph graph;
  const auto input = [&] { return graph.add_input(Layout::row_major({dtype, kShape})); };
  const std::array inputs{input(), input(), input()};
  return *graph[build::formula(graph, dtype, write, inputs[0], inputs[1], inputs[2])].template as<Elementwise>();
}

Opcode rounding(DType dtype) { return dtype == DType::kFloat16 ? kRoundToFloat16 : kRoundToBFloat16; }

Elementwise gated_slope(DType dtype, Opcode activation = kGelu) {
  return written(dtype, [&](Term gate, Term dy, Term value) {
    return gradients::through(activation, 0, call(rounding(dtype), dy * value), gate, gate);
  });
}

TEST(CudaFormulas, AreFoundByWhatTheyCompute) {
  const cuda::FormulaMatch slope = cuda::match_formula(gated_slope(DType::kFloat16), 3).value_or(cuda::FormulaMatch{});
  EXPECT_EQ(slope.formula, cuda::Formula::kGatedGeluSlope);
  EXPECT_THAT(slope.operands, ::testing::ElementsAre(1, 2, 0));

  Elementwise other = gated_slope(DType::kFloat16);
  std::ranges::find(other.program, 0.5F, &Instruction::constant)->constant = 0.25F;
  EXPECT_FALSE(cuda::match_formula(other, 3));
  other = gated_slope(DType::kFloat16);
  other.result.dtype = DType::kBFloat16;
  EXPECT_FALSE(cuda::match_formula(other, 3));
  EXPECT_FALSE(cuda::match_formula(gated_slope(DType::kFloat16, kSilu), 3));
}

class CudaFormulaTest : public OpTest {};
HEADRACE_TEST_ON(CudaFormulaTest, {"cuda"}, {DType::kFloat16, DType::kBFloat16});

TEST_P(CudaFormulaTest, EachHasAKernel) {
  const Opcode round = rounding(dtype());
  const auto expect_kernel = [&](const Elementwise& op, const Operands& operands) {
    EXPECT_EQ(check_kernel(op, operands), "elementwise_formula");
  };
  const HostTensor a = normal(kShape);
  const HostTensor b = with_element(normal(kShape, 0, 3), 9, kNan);
  const HostTensor c = normal(kShape);
  const Operand scale = broadcast(uniform(DType::kFloat32, {}, 2, 3), kShape);
  expect_kernel({.result = a.type}, {uniform(DType::kFloat32, kShape, -2, 2)});
  expect_kernel(written(dtype(), [](Term x, Term y, Term) { return x + y; }), {a, b});
  expect_kernel(written(dtype(), [&](Term x, Term y, Term z) { return x + call(round, y + z); }), {a, b, c});
  expect_kernel(written(dtype(), [](Term x, Term y, Term) { return x * y; }), {scale, b});
  expect_kernel(written(dtype(), [&](Term x, Term y, Term) { return call(round, call(kGelu, x)) * y; }), {b, a});
  expect_kernel(gated_slope(dtype()), {b, a, c});
}

}  // namespace
}  // namespace headrace::testing

#endif
