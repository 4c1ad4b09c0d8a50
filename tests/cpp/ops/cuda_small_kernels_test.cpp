// The CUDA norms and copies: which kernel each size gets, and the sizes that only reach a kernel on a GPU.
#include "support/op_test.h"

namespace headrace::testing {
namespace {

constexpr GroupNorm kNormThenSilu{.groups = 32, .activation = Activation::kSilu};

class CudaSmallKernelsTest : public OpTest {
 protected:
  std::string group_norm_for(const Shape& x) const { return kernel_for(kNormThenSilu, {x, {x[2]}, {x[2]}}); }
};
HEADRACE_TEST_ON(CudaSmallKernelsTest, {"cuda"}, {DType::kFloat16});

TEST_P(CudaSmallKernelsTest, GroupNormTakesOneLaunchForSmallImages) {
  EXPECT_EQ(group_norm_for({2, 64, 1280}), "group_norm_resident");
  EXPECT_EQ(group_norm_for({2, 4096, 320}), "group_norm_streamed");
  EXPECT_EQ(group_norm_for({1, 1 << 20, 128}), "group_norm_streamed");
  EXPECT_EQ(group_norm_for({1, 100, 96}), "group_norm_streamed_elements");
  EXPECT_EQ(group_norm_for({1, 3, 32 * 1001}), "group_norm_general");
}

TEST_P(CudaSmallKernelsTest, GroupNormAtTheSizesOfAStep) {
  for (const Shape& x : {Shape{2, 4096, 320}, {2, 1021, 960}, {1, 30'011, 128}}) {
    const Operands operands{normal(x, 2), normal({x[2]}), normal({x[2]})};
    check_graph(single_op_case(kNormThenSilu, operands), usual_tolerance(dtype()));
  }
}

TEST_P(CudaSmallKernelsTest, LayerNormHoldsAlignedRowsInRegisters) {
  for (const int64_t width : {320, 768, 1280, 10'240}) {
    EXPECT_EQ(kernel_for(LayerNorm{}, {{77, width}, {width}, {width}}), "layer_norm_registers");
  }
  for (const int64_t width : {77, 10'248})
    EXPECT_EQ(kernel_for(LayerNorm{}, {{77, width}, {}, {}}), "layer_norm_general");
}

TEST_P(CudaSmallKernelsTest, CopiesAndElementwiseMoveVectorsOrTiles) {
  const Shape shape{2, 40, 72};
  EXPECT_EQ(check_kernel(Copy{}, {normal(shape)}, kExact), "copy_vectors");
  EXPECT_EQ(check_kernel(Copy{}, {in_order(normal(shape), {0, 2, 1})}, kExact), "copy_transposed");
  EXPECT_EQ(check_kernel(Copy{}, {in_order(normal({9, 2, 72}), {0, 2, 1})}, kExact), "copy_gathered");
  EXPECT_EQ(kernel_for(Elementwise{.result = {dtype(), shape}, .program = {{Opcode::kSub, {0, 1}}}}, {shape, shape}),
            "elementwise_vectors");
}

}  // namespace
}  // namespace headrace::testing
