// Each of the CPU's special kernels is reached and right, with every instruction set and thread count.
#ifdef HEADRACE_WITH_CPU

#include <hwy/targets.h>
#include <omp.h>

#include <cmath>

#include "backends/cpu/bfloat16_product.h"
#include "support/forwarding_backend.h"
#include "support/large_test.h"

namespace headrace::testing {
namespace {

constexpr Conv2d kSame{.pad_before = {1, 1}, .pad_after = {1, 1}};
constexpr Conv2d kUpsampling{.pad_before = {1, 1}, .pad_after = {1, 1}, .upsample = true};

// Changes the thread count as soon as a kernel is prepared.
class ChangesThreads final : public ForwardingBackend {
 public:
  ChangesThreads(Backend& inner, int threads) : ForwardingBackend(inner), threads_(threads) {}

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    std::unique_ptr<Kernel> kernel = inner().prepare(spec);
    omp_set_num_threads(threads_);
    return kernel;
  }

 private:
  int threads_;
};

class CpuKernelsTest : public OpTest {
 protected:
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    omp_set_num_threads(threads_before_);
  }

  // With every part of the epilogue.
  std::string check_conv(Conv2d op, const Shape& x, const Shape& weight, const Axes& weight_order = {0, 1, 2, 3}) {
    op.activation = Activation::kSilu;
    Operands operands{normal(x), as_weight(in_order(unit_weight(weight), weight_order)), normal({weight[0]}),
                      normal({x[0], weight[0]}), kAbsent};
    operands[Conv2d::kResidual] = normal(expected_result(op, operands).type.shape);
    return check_kernel(op, operands);
  }

  std::string check_linear(int64_t rows, int64_t in, int64_t out, bool gated) {
    return check_kernel(
        Linear{.activation = Activation::kGelu, .gated = gated},
        {normal({rows, in}), as_weight(unit_weight({out, in})), normal({out}), normal({rows, gated ? out / 2 : out})});
  }

  std::unique_ptr<Kernel> prepare(const Op& op, const std::vector<Shape>& operands, const Shape& result) const {
    std::vector<std::optional<Layout>> layouts;
    for (const Shape& shape : operands) {
      layouts.push_back(shape.empty() ? std::nullopt : std::optional(Layout::row_major({dtype(), shape})));
    }
    return backend().prepare({op, layouts, Layout::row_major({dtype(), result})});
  }

  static std::string with_native_suffix(const std::string& name) {
    return dtype() == DType::kBFloat16 && cpu::has_bfloat16_products() ? name + "_onednn" : name;
  }

  static void for_each_instruction_set(const std::function<void()>& test) {
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      SCOPED_TRACE(hwy::TargetName(target));
      hwy::SetSupportedTargetsForTest(target);
      test();
    }
  }

 private:
  int threads_before_ = omp_get_max_threads();
};
HEADRACE_TEST_ON(CpuKernelsTest, {"cpu"}, {kComputeFloats.begin(), kComputeFloats.end()});

TEST_P(CpuKernelsTest, Winograd) {
  EXPECT_EQ(check_conv(kSame, {2, 30, 37, 40}, {70, 40, 3, 3}), "conv2d_winograd_4x4");
  EXPECT_EQ(check_conv(kSame, {2, 8, 7, 40}, {70, 40, 3, 3}, {0, 2, 3, 1}), "conv2d_winograd_4x4");
  EXPECT_EQ(check_conv({.pad_before = {0, 2}, .pad_after = {3, 0}}, {1, 11, 12, 17}, {5, 17, 3, 3}),
            "conv2d_winograd_4x4");
  EXPECT_EQ(check_conv(kSame, {2, 4, 3, 72}, {70, 72, 3, 3}), "conv2d_winograd_2x2");
}

TEST_P(CpuKernelsTest, WinogradWithUpsampling) {
  EXPECT_EQ(check_conv(kUpsampling, {2, 15, 17, 40}, {70, 40, 3, 3}), "conv2d_upsample_winograd_4x4");
  EXPECT_EQ(check_conv(kUpsampling, {3, 1, 2, 40}, {70, 40, 3, 3}), "conv2d_upsample_winograd_2x2");
}

TEST_P(CpuKernelsTest, SpeechOnEveryInstructionSet) {
  if (dtype() != DType::kFloat32) return;  // These ops have no other.
  for_each_instruction_set([&] {
    for (const int64_t taps : {1, 2, 3, 5, 7}) {
      check_kernel(Conv1d{.dilation = 2, .pad_before = 2 * taps - 2, .negative_slope = 0.2F},
                   {normal({1, 99, 19}), as_weight(unit_weight({21, 19, taps})), normal({21}), normal({1, 3, 19}),
                    normal({19}), normal({19}), normal({1, 99, 21}), kAbsent});
    }
    check_kernel(Lstm{}, {normal({3, 2, 76}), as_weight(unit_weight({76, 19})), normal({76}), kAbsent, kAbsent});
  });
}

TEST_P(CpuKernelsTest, DirectConvolution) {
  EXPECT_EQ(check_conv(kSame, {2, 9, 20, 3}, {70, 3, 3, 3}), "conv2d_direct");
  EXPECT_EQ(check_conv(kUpsampling, {1, 5, 6, 3}, {9, 3, 3, 3}), "conv2d_direct");
  EXPECT_EQ(check_conv({.stride = {2, 2}}, {2, 9, 11, 150}, {70, 150, 3, 3}), "conv2d_direct");
  EXPECT_EQ(check_conv({.groups = 3}, {1, 6, 7, 3}, {6, 1, 3, 3}), "conv2d_direct");
}

TEST_P(CpuKernelsTest, DepthwiseConvolution) {
  const Conv2d wide{.stride = {2, 3}, .dilation = {1, 2}, .pad_before = {2, 9}, .pad_after = {2, 1}, .groups = 70};
  EXPECT_EQ(check_conv(wide, {2, 19, 23, 70}, {70, 1, 5, 4}), "conv2d_depthwise");
  EXPECT_EQ(check_conv({.groups = 5}, {1, 3, 3, 5}, {5, 1, 3, 3}, {2, 3, 0, 1}), "conv2d_depthwise");
}

TEST_P(CpuKernelsTest, PointwiseConvolution) {
  EXPECT_EQ(check_conv({}, {2, 5, 7, 40}, {70, 40, 1, 1}), "conv2d_pointwise");
  EXPECT_EQ(check_conv({}, {2, 13, 17, 350}, {135, 350, 1, 1}), with_native_suffix("conv2d_pointwise"));
}

TEST_P(CpuKernelsTest, LargeProductsUseNativeBFloat16WhereThereIsOne) {
  EXPECT_EQ(check_linear(7, 40, 70, false), "linear");
  EXPECT_EQ(check_linear(301, 501, 135, false), with_native_suffix("linear"));
  EXPECT_EQ(check_linear(301, 501, 270, true), with_native_suffix("linear"));
  EXPECT_EQ(check_kernel(MatMul{}, {normal({1, 2, 301, 501}), in_order(normal({1, 2, 501, 135}), {0, 1, 3, 2})}),
            with_native_suffix("matmul"));
}

TEST_P(CpuKernelsTest, TransposingCopy) {
  EXPECT_EQ(check_kernel(Copy{}, {in_order(normal({3, 70, 45}), {0, 2, 1})}, kExact), "copy_transpose");
  EXPECT_EQ(check_kernel(Copy{}, {in_order(normal({3, 70, 4}), {0, 2, 1})}, kExact), "copy");
}

TEST_P(CpuKernelsTest, StableDiffusionGetsWinogradAtEveryLevel) {
  const auto kernel = [&](const Conv2d& op, int64_t side, int64_t channels) {
    return kernel_for(op, {{2, side, side, channels}, {channels, channels, 3, 3}, {}, {}, {}});
  };
  EXPECT_EQ(kernel(kSame, 32, 320), "conv2d_winograd_4x4");
  EXPECT_EQ(kernel(kSame, 8, 1280), "conv2d_winograd_4x4");
  EXPECT_EQ(kernel(kSame, 4, 1280), "conv2d_winograd_2x2");
  EXPECT_EQ(kernel(kUpsampling, 4, 1280), "conv2d_upsample_winograd_4x4");
}

// The activations of a VAE's last layers take 256 MiB or more at this size.
TEST_P(CpuKernelsTest, ScratchDoesNotGrowWithTheImage) {
  constexpr int64_t kMostBytes = 16 << 20;
  omp_set_num_threads(4);
  const Shape image{1, 1024, 1024, 128};
  const Shape positions{1, 1024 * 1024, 128};
  const Shape tokens{1, 16384, 1, 512};
  EXPECT_LT(prepare(kSame, {image, {128, 128, 3, 3}, {}, {}, {}}, image)->scratch_bytes(), kMostBytes);
  EXPECT_LT(prepare(GroupNorm{.groups = 32}, {positions, {}, {}}, positions)->scratch_bytes(), kMostBytes);
  EXPECT_LT(prepare(Attention{}, {tokens, tokens, tokens, {}}, tokens)->scratch_bytes(), kMostBytes);
}

TEST_P(CpuKernelsTest, ThreadCountMayChangeAfterPreparing) {
  const auto check_threads = [&](const Op& op, const Operands& operands) {
    const HostTensor expected = expected_result(op, operands);
    Placement placement{.result = Layout::row_major(expected.type)};
    for (const auto& operand : operands)
      placement.operands.push_back(operand ? std::optional(operand->layout) : std::nullopt);
    for (const auto& [preparing, launching] : {std::pair(1, 5), std::pair(5, 1), std::pair(3, 4), std::pair(4, 3)}) {
      SCOPED_TRACE(to_string(op) + " from " + std::to_string(preparing) + " threads");
      omp_set_num_threads(preparing);
      ChangesThreads changing(backend(), launching);
      const RunResult run = run_kernel(changing, op, operands, placement, /*replay=*/false);
      EXPECT_TRUE(is_close(run.outputs[0], expected, usual_tolerance(dtype())));
    }
  };
  check_threads(kSame, {normal({2, 41, 45, 16}), unit_weight({70, 16, 3, 3}), kAbsent, kAbsent, kAbsent});
  check_threads(Linear{}, {normal({301, 501}), unit_weight({135, 501}), kAbsent, kAbsent});
  check_threads(GroupNorm{.groups = 4}, {normal({2, 700, 24}), kAbsent, kAbsent});
  check_threads(Attention{.scale = 0.2F},
                {normal({2, 70, 3, 24}), normal({2, 99, 3, 24}), normal({2, 99, 3, 24}), kAbsent});
}

TEST_P(CpuKernelsTest, EveryInstructionSetRunsTheKernels) {
  for_each_instruction_set([&] {
    check_conv(kSame, {1, 9, 11, 35}, {21, 35, 3, 3});
    check_conv(kUpsampling, {1, 1, 2, 35}, {21, 35, 3, 3});
    check_conv({.groups = 21}, {1, 5, 6, 21}, {21, 1, 3, 3});
    check_linear(13, 37, 142, true);
    check_kernel(GroupNorm{.groups = 3, .activation = Activation::kGeluTanh},
                 {normal({2, 9, 21}, 5), normal({21}), normal({21})});
    check_kernel(LayerNorm{}, {normal({3, 37}, 5), normal({37}), normal({37})});
    check_kernel(Softmax{}, {with_element(normal({3, 37}), 40, kNan)});
    check_kernel(Attention{.scale = 0.3F},
                 {normal({1, 19, 2, 10}), normal({1, 101, 2, 10}), normal({1, 101, 2, 10}), normal({1, 2, 19, 101})});
  });
}

// Around each power of two: exact values, ties of both 16-bit types, and numbers just past a tie.
TEST_P(CpuKernelsTest, EveryInstructionSetConvertsExactly) {
  std::vector<double> values{0, kInf, -kInf, kNan};
  for (int exponent = -27; exponent <= 17; ++exponent) {
    for (const double mantissa :
         {1.0, 0x1.002p0, 0x1.006p0, 0x1.00201p0, 0x1.01p0, 0x1.03p0, 1.5, 0x1.ffdp0, 0x1.ffep0}) {
      values.insert(values.end(), {std::ldexp(mantissa, exponent), -std::ldexp(mantissa, exponent)});
    }
  }
  const TensorType wide{DType::kFloat32, {std::ssize(values)}};
  const TensorType narrow{dtype(), wide.shape};
  for_each_instruction_set([&] {
    check_kernel(Elementwise{.result = narrow}, {make_tensor(wide, values)}, kExact);
    check_kernel(Elementwise{.result = wide}, {make_tensor(narrow, values)}, kExact);
  });
}

class PastTwoBillionElementsOnCpu : public LargeTest {};
HEADRACE_TEST_ON(PastTwoBillionElementsOnCpu, {"cpu"}, {DType::kFloat16});

TEST_P(PastTwoBillionElementsOnCpu, Winograd) {
  check_periodic(kSame, {normal({1, 4, 24, 512}), unit_weight({4, 512, 3, 3}), kAbsent, kAbsent, kAbsent}, 1);
}

}  // namespace
}  // namespace headrace::testing

#endif
