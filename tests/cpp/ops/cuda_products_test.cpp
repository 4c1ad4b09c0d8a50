// Reaches each CUDA product and convolution kernel by name. The rule that chooses among them looks at the number of
// SMs, so these tests state one: with few, a small problem takes the many waves of a large one.
#ifdef HEADRACE_WITH_CUDA

#include "choosing_for.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr int kH100Sms = 132;
constexpr Conv2d kSame{.pad_before = {1, 1}, .pad_after = {1, 1}, .allow_tf32 = true};
constexpr Conv2d kUpsampling{.pad_before = {1, 1}, .pad_after = {1, 1}, .upsample = true, .allow_tf32 = true};
constexpr Linear kPlain{.allow_tf32 = true};
constexpr Linear kGeglu{.activation = Activation::kGelu, .gated = true, .allow_tf32 = true};

class CudaProductTest : public OpTest {
 protected:
  static bool on_hopper() { return cuda::query_device(0).hopper; }

  // `shapes` are the operands'; an empty one is left out. Returns the kernel.
  std::string check_on(int sm_count, bool hopper, const Op& op, const std::vector<Shape>& shapes) {
    Operands operands;
    for (const Shape& shape : shapes) {
      const size_t position = operands.size();
      const bool is_weight = std::holds_alternative<GroupedLinear>(op) ? position % 2 == 1 : position == 1;
      operands.push_back(shape.empty() ? kAbsent
                                       : std::optional<Operand>(is_weight && !std::holds_alternative<MatMul>(op)
                                                                    ? unit_weight(shape)
                                                                    : normal(shape)));
    }
    cuda::DeviceInfo device = with_sms(sm_count);
    device.hopper = hopper;
    // TF32 has the precision of float16.
    const double tolerance = usual_tolerance(dtype() == DType::kFloat32 ? DType::kFloat16 : dtype());
    return check_chosen_for(device, backend(), op, operands, expected_result(op, operands), tolerance);
  }

  static std::vector<Shape> linear(int64_t rows, int64_t in, int64_t out, bool residual = false) {
    return {{rows, in}, {out, in}, {out}, residual ? Shape{rows, out} : Shape{}};
  }

  static std::vector<Shape> matmul(int64_t rows, int64_t in, int64_t out, bool addend = false) {
    if (!addend) return {{1, 1, rows, in}, {1, 1, in, out}};
    return {{1, 1, rows, in}, {1, 1, in, out}, {1, 1, rows, out}, {}};
  }

  // 3x3, with bias, shift and residual.
  static std::vector<Shape> conv(const Shape& x, int64_t out, int64_t scale = 1) {
    return {x, {out, x[3], 3, 3}, {out}, {x[0], out}, {x[0], x[1] * scale, x[2] * scale, out}};
  }
};
HEADRACE_TEST_ON(CudaProductTest, {"cuda"}, {kComputeFloats.begin(), kComputeFloats.end()});

TEST_P(CudaProductTest, Sm80Kernel) {
  const std::string unit = dtype() == DType::kFloat32 ? "linear_mma" : "linear_mma_matrices";
  EXPECT_EQ(check_on(2, false, kPlain, linear(300, 200, 264, true)), unit);
  EXPECT_EQ(check_on(2, false, kGeglu, linear(300, 72, 400)), unit);
  // Fewer steps than stages, so that a block loads for several tiles at once.
  EXPECT_EQ(check_on(1, false, GroupedLinear{.allow_tf32 = true}, {{300, 24}, {136, 24}, {136}, {72, 24}, {}}),
            "grouped_" + unit);
  EXPECT_EQ(check_on(108, false, kGeglu, linear(70, 4104, 80)), "linear_mma_split");
  EXPECT_EQ(check_on(2, false, kSame, conv({2, 13, 11, 24}, 136)), "conv2d_mma");
  EXPECT_EQ(check_on(108, false, kSame, conv({2, 5, 6, 328}, 72)), "conv2d_mma_split");
  EXPECT_EQ(check_on(2, false, kUpsampling, conv({2, 13, 11, 24}, 136, 2)), "conv2d_folded_mma");
}

TEST_P(CudaProductTest, Sm80KernelOfPatches) {
  if (dtype() == DType::kFloat32) GTEST_SKIP() << "It takes 16-bit operands.";
  EXPECT_EQ(check_on(2, false, kSame, conv({2, 30, 27, 96}, 136)), "conv2d_mma_patches");
  EXPECT_EQ(check_on(2, false, Conv2d{.pad_before = {2, 0}}, {{1, 47, 33, 32}, {8, 32, 3, 3}, {}, {}, {}}),
            "conv2d_mma_patches");
}

TEST_P(CudaProductTest, NarrowKernel) {
  if (dtype() == DType::kFloat32) GTEST_SKIP() << "It takes 16-bit operands.";
  EXPECT_EQ(check_on(2, false, Linear{.activation = Activation::kSilu}, linear(77, 2056, 16, true)), "linear_narrow");
  EXPECT_EQ(check_on(2, false, GroupedLinear{}, {{35, 328}, {8, 328}, {8}, {32, 328}, {}, {24, 328}, {24}}),
            "grouped_linear_narrow");
  EXPECT_EQ(check_on(2, false, MatMul{}, matmul(77, 1288, 24, true)), "matmul_narrow");
  EXPECT_EQ(check_on(2, false, MatMul{}, matmul(3, 8, 8)), "matmul_narrow");
  EXPECT_EQ(check(MatMul{}, {normal({1, 1, 20, 72}), in_order(normal({1, 1, 72, 16}), {0, 1, 3, 2})}), "matmul_narrow");
}

TEST_P(CudaProductTest, Sm80KernelReadsTurnedWeights) {
  if (dtype() == DType::kFloat32) GTEST_SKIP() << "Those are copied.";
  EXPECT_EQ(check_on(2, false, MatMul{}, matmul(300, 200, 264, true)), "matmul_turned_mma");
  EXPECT_EQ(check_on(108, false, MatMul{}, matmul(70, 4104, 80)), "matmul_turned_mma_split");
}

TEST_P(CudaProductTest, AddendWithNoScaleMayLieInAnyOrder) {
  if (dtype() == DType::kFloat32) GTEST_SKIP() << "Only 16-bit products take one.";
  for (const Axes& order : {Axes{0, 1, 2, 3}, Axes{0, 1, 3, 2}}) {
    check_kernel(MatMul{},
                 {normal({1, 1, 33, 264}), normal({1, 1, 264, 72}), in_order(normal({1, 1, 33, 72}), order), kAbsent});
  }
}

TEST_P(CudaProductTest, ActivationsInTheTile) {
  Linear op = kPlain;
  for (const Activation activation : kActivations) {
    op.activation = activation;
    EXPECT_THAT(check_on(2, on_hopper(), op, linear(200, 64, 192)), Not(HasSubstr("split")));
  }
}

TEST_P(CudaProductTest, TensorCoresTakeFloat32OnlyIfAllowed) {
  EXPECT_EQ(kernel_for(Linear{}, linear(4096, 640, 640)).starts_with("linear_fma"), dtype() == DType::kFloat32);
  EXPECT_THAT(kernel_for(kPlain, linear(4096, 640, 640)), HasSubstr(on_hopper() ? "linear_wgmma" : "linear_mma"));
  EXPECT_EQ(kernel_for(Conv2d{.groups = 8}, {{1, 9, 9, 8}, {8, 1, 3, 3}, {}, {}, {}}), "conv2d_grouped");
}

class HopperProductTest : public CudaProductTest {
 protected:
  void SetUp() override {
    CudaProductTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (!on_hopper()) GTEST_SKIP() << "These kernels need a Hopper GPU.";
  }
};
HEADRACE_TEST_ON(HopperProductTest, {"cuda"}, {kComputeFloats.begin(), kComputeFloats.end()});

TEST_P(HopperProductTest, TurnedWeights) {
  if (dtype() == DType::kFloat32) GTEST_SKIP() << "Those are copied.";
  const auto unit = [&](int sm_count, const std::vector<Shape>& shapes) {
    return check_on(sm_count, true, MatMul{}, shapes).substr(std::string_view("matmul_turned_").size());
  };
  EXPECT_EQ(unit(kH100Sms, matmul(300, 200, 88, true)), "wgmma_128x64");
  EXPECT_EQ(unit(6, matmul(300, 200, 192)), "wgmma_128x96");
  EXPECT_EQ(unit(4, matmul(2300, 200, 384, true)), "wgmma_128x128_turns");
  EXPECT_EQ(unit(6, matmul(300, 200, 288, true)), "wgmma_128x160");
  EXPECT_EQ(unit(4, matmul(200, 200, 1600, true)), "wgmma_128x160_turns_paired");
  EXPECT_EQ(unit(4, matmul(200, 1032, 480, true)), "wgmma_128x256");
  EXPECT_EQ(unit(kH100Sms, matmul(70, 4104, 96, true)), "wgmma_128x64_split");
}

TEST_P(HopperProductTest, EveryTileShape) {
  EXPECT_EQ(check_on(kH100Sms, true, kPlain, linear(300, 200, 96, true)), "linear_wgmma_128x64");
  EXPECT_EQ(check_on(6, true, kPlain, linear(300, 200, 192, true)), "linear_wgmma_128x96");
  EXPECT_EQ(check_on(4, true, kPlain, linear(2300, 200, 384, true)), "linear_wgmma_128x128_turns");
  EXPECT_EQ(check_on(6, true, kPlain, linear(300, 200, 288, true)), "linear_wgmma_128x160");
  EXPECT_EQ(check_on(4, true, kPlain, linear(2300, 200, 320, true)), "linear_wgmma_128x160_turns");
  EXPECT_EQ(check_on(4, true, kPlain, linear(200, 1032, 480, true)), "linear_wgmma_128x256");
}

TEST_P(HopperProductTest, GatesInTheTile) {
  EXPECT_EQ(check_on(kH100Sms, true, kGeglu, linear(300, 200, 192)), "linear_wgmma_128x64");
  EXPECT_EQ(check_on(4, true, kGeglu, linear(1100, 200, 448)), "linear_wgmma_128x128_turns");
  EXPECT_EQ(check_on(4, true, kGeglu, linear(200, 1032, 512)), "linear_wgmma_128x256");
}

TEST_P(HopperProductTest, LateEpilogues) {
  const std::string wide = dtype() == DType::kFloat32 ? "linear_wgmma_128x256" : "linear_wgmma_128x256_late";
  // Blocks have different numbers of tiles, and the last tiles are ragged both ways.
  EXPECT_EQ(check_on(3, true, kGeglu, linear(203, 1032, 960)), wide);
  EXPECT_EQ(check_on(4, true, kPlain, {{203, 1032}, {992, 1032}, {}, {}}), wide);
  EXPECT_EQ(check_on(2, true, GroupedLinear{.allow_tf32 = true}, {{203, 1032}, {224, 1032}, {224}, {512, 1032}, {}}),
            "grouped_" + wide);
  if (dtype() == DType::kFloat32) return;
  for (const Activation activation : kActivations) {
    EXPECT_EQ(check_on(2, true, Linear{.activation = activation}, linear(389, 1024, 256)), wide);
  }
  EXPECT_THAT(check_on(2, true, kPlain, linear(389, 960, 256)), Not(HasSubstr("late")));
  EXPECT_EQ(check_on(2, true, kPlain, linear(645, 3072, 256)), wide + "_paired");
  EXPECT_THAT(check_on(2, true, kPlain, linear(389, 1024, 256, true)), Not(HasSubstr("late")));
  EXPECT_THAT(check_on(2, true, Linear{.gated = true}, linear(389, 1024, 256)), Not(HasSubstr("late")));
}

TEST_P(HopperProductTest, ScaleComesBeforeTheResidual) {
  const auto unit = [&](int sm_count, bool hopper, const Linear& op, int64_t rows, int64_t in, int64_t out) {
    std::vector<Shape> shapes = linear(rows, in, op.gated ? 2 * out : out);
    shapes.back() = {rows, out};
    shapes.push_back({out});
    return check_on(sm_count, hopper, op, shapes).substr(std::string_view("linear_scaled_").size());
  };
  EXPECT_THAT(unit(2, false, kPlain, 300, 200, 264), HasSubstr("mma"));
  EXPECT_EQ(unit(kH100Sms, true, kPlain, 70, 4104, 96), "wgmma_128x64_split");
  EXPECT_THAT(unit(4, true, kGeglu, 1100, 200, 224), HasSubstr("wgmma"));
  if (dtype() == DType::kFloat32) return;
  EXPECT_EQ(unit(4, true, kPlain, 2300, 200, 384), "wgmma_128x128_turns");
  EXPECT_EQ(unit(4, true, kPlain, 2300, 200, 320), "wgmma_128x160_turns");
  EXPECT_EQ(unit(4, true, kPlain, 200, 1032, 480), "wgmma_128x256");
  for (const int64_t out : {24, 160}) {
    check(Linear{}, {normal({130, 72}), as_weight(unit_weight({out, 72})), kAbsent, normal({130, out}), normal({out})});
  }
}

TEST_P(HopperProductTest, PairsOfBlocksShareWeights) {
  EXPECT_EQ(check_on(4, true, kPlain, linear(200, 200, 1600, true)), "linear_wgmma_128x160_turns_paired");
  // An odd number of row tiles, which leaves the last one a partner with no rows.
  EXPECT_EQ(check_on(4, true, kSame, conv({1, 29, 30, 456}, 120)), "conv2d_wgmma_128x128_turns_paired");
}

TEST_P(HopperProductTest, SplitDepth) {
  EXPECT_EQ(check_on(kH100Sms, true, kPlain, linear(70, 4104, 96, true)), "linear_wgmma_128x64_split");
  EXPECT_EQ(check_on(kH100Sms, true, kGeglu, linear(70, 4104, 128)), "linear_wgmma_128x64_split");
  EXPECT_EQ(check_on(kH100Sms, true, kUpsampling, conv({1, 5, 6, 1000}, 40, 2)), "conv2d_folded_wgmma_128x64_split");
}

TEST_P(HopperProductTest, WindowsOverManyWaves) {
  EXPECT_EQ(check_on(4, true, kSame, conv({3, 37, 29, 72}, 152)), "conv2d_wgmma_128x160_turns");
  EXPECT_EQ(check_on(4, true, kUpsampling, conv({2, 21, 19, 72}, 120, 2)), "conv2d_folded_wgmma_128x128_turns");
}

TEST_P(HopperProductTest, GroupedPartsOfSeveralWidths) {
  std::vector<Shape> shapes{{154, 136}};
  for (int64_t part = 0; part < 19; ++part) {
    const int64_t columns = 32 * (1 + part % 6);
    shapes.insert(shapes.end(), {{columns, 136}, part % 2 == 0 ? Shape{columns} : Shape{}});
  }
  EXPECT_THAT(check_on(4, true, GroupedLinear{.allow_tf32 = true}, shapes), HasSubstr("grouped_linear_wgmma"));
}

TEST_P(HopperProductTest, HaloKernelTakesLarge16BitWeights) {
  const auto named = [](const char* halo) { return HasSubstr(dtype() == DType::kFloat32 ? "conv2d_wgmma" : halo); };
  for (const Shape& x : {Shape{2, 8, 8, 640}, {3, 7, 9, 648}, {1, 15, 6, 640}}) {
    EXPECT_THAT(check_on(kH100Sms, true, kSame, conv(x, 250)), named("conv2d_halo_8x16"));
  }
  for (const Shape& x : {Shape{1, 31, 13, 648}, {2, 15, 15, 648}}) {
    EXPECT_THAT(check_on(8, true, kSame, conv(x, 250)), named("conv2d_halo_8x32"));
  }
}

}  // namespace
}  // namespace headrace::testing

#endif  // HEADRACE_WITH_CUDA
