// The layers of Kokoro and of Piper's voices, at the sizes of about five seconds of speech. They are always float32.
#include <fmt/format.h>

#include "cases.h"

namespace headrace::bench {
namespace {

struct Sizes {
  std::string_view workload;
  int64_t length, in, out, taps, dilation = 1;
  int64_t upsampling = 1;
};

constexpr Sizes kConvolutions[] = {
    {"kokoro", 80, 512, 512, 5},          {"kokoro", 200, 512, 512, 3},       {"kokoro", 200, 1090, 1024, 3},
    {"kokoro", 200, 1090, 1024, 1},       {"kokoro", 400, 256, 256, 3},       {"kokoro", 400, 512, 256, 20, 1, 10},
    {"kokoro", 4000, 256, 256, 3},        {"kokoro", 4000, 256, 256, 7, 3},   {"kokoro", 4000, 256, 256, 11},
    {"kokoro", 4000, 256, 128, 12, 1, 6}, {"kokoro", 24001, 128, 128, 3},     {"kokoro", 24001, 128, 128, 7},
    {"kokoro", 24001, 128, 128, 11},      {"kokoro", 24001, 128, 128, 11, 5}, {"kokoro", 24001, 128, 22, 7},
    {"piper", 170, 192, 192, 1},          {"piper", 170, 768, 192, 3},        {"piper", 430, 192, 384, 5},
    {"piper", 430, 256, 128, 16, 1, 8},   {"piper", 3440, 128, 128, 5, 6},    {"piper", 3440, 128, 64, 16, 1, 8},
    {"piper", 27520, 64, 64, 3, 2},       {"piper", 27520, 64, 64, 7, 12},    {"piper", 27520, 64, 32, 8, 1, 4},
    {"piper", 110080, 32, 32, 3},         {"piper", 110080, 32, 32, 5, 6},    {"piper", 110080, 32, 32, 7, 12},
    {"piper", 110080, 32, 1, 7},
};

Layout floats(const Shape& shape) { return dense(DType::kFloat32, shape); }

Case convolution_case(const Sizes& sizes) {
  const bool transposed = sizes.upsampling > 1;
  const int64_t pad = transposed ? (sizes.taps - sizes.upsampling) / 2 : sizes.taps / 2 * sizes.dilation;
  Conv1d op{.stride = sizes.upsampling,
            .dilation = sizes.dilation,
            .pad_before = pad,
            .pad_after = pad,
            .transposed = transposed};
  std::vector<std::optional<Layout>> operands(Conv1d::kOperandCount);
  Layout weight = floats({sizes.out, sizes.in, sizes.taps});
  if (transposed) weight.strides = dense_strides(weight.shape, {1, 0, 2});
  operands[Conv1d::kX] = floats({1, sizes.length, sizes.in});
  operands[Conv1d::kWeight] = weight;
  operands[Conv1d::kBias] = floats({sizes.out});
  if (sizes.in == sizes.out) operands[Conv1d::kResidual] = operands[Conv1d::kX];
  if (sizes.workload == "kokoro" && sizes.in == sizes.out && sizes.length > 1000) {
    operands[Conv1d::kFactors] = floats({1, NormFactors::kRowCount, sizes.in});
    operands[Conv1d::kFrequency] = operands[Conv1d::kAmplitude] = floats({sizes.in});
  } else {
    op.negative_slope = 0.1F;
  }
  return {
      .name = fmt::format("conv1d/{}/{}x{}to{}_taps{}_{}{}", sizes.workload, sizes.length, sizes.in, sizes.out,
                          sizes.taps, transposed ? "up" : "dilation", transposed ? sizes.upsampling : sizes.dilation),
      .op = op,
      .operands = std::move(operands),
      .flops = 2.0 * static_cast<double>(sizes.length * weight.elements())};
}

// Kokoro's STFT and its inverse are convolutions with the Fourier waves: 20 samples to 11 complex bins, every 5.
Case fourier_case(int64_t frames, bool inverse) {
  std::vector<std::optional<Layout>> operands(Conv1d::kOperandCount);
  operands[Conv1d::kX] = floats(inverse ? Shape{1, frames, 22} : Shape{1, 5 * frames + 15, 1});
  operands[Conv1d::kWeight] = floats(inverse ? Shape{1, 22, 20} : Shape{22, 1, 20});
  return {.name = fmt::format("conv1d/kokoro/{}stft_{}", inverse ? "inverse_" : "", frames),
          .op = Conv1d{.stride = 5, .transposed = inverse},
          .operands = std::move(operands),
          .flops = 2.0 * static_cast<double>(frames) * 22 * 20};
}

Case lstm_case(int64_t steps, int64_t size) {
  Case result{.name = fmt::format("lstm/kokoro/{}x{}", steps, size),
              .op = Lstm{},
              .flops = 16.0 * static_cast<double>(steps * size * size)};
  for (int direction = 0; direction < 2; ++direction) {
    result.operands.insert(result.operands.end(),
                           {floats({steps, 1, 4 * size}), floats({4 * size, size}), floats({4 * size}), {}, {}});
  }
  return result;
}

Case norm_factors_case(int64_t length, int64_t channels) {
  return {.name = fmt::format("norm_factors/kokoro/{}x{}", length, channels),
          .op = NormFactors{},
          .operands = {floats({1, length, channels}), floats({1, channels}), floats({1, channels})}};
}

std::vector<Case> speech_cases(DType /*dtype*/) {
  std::vector<Case> cases{lstm_case(80, 256),           lstm_case(200, 256),           norm_factors_case(200, 1090),
                          norm_factors_case(4000, 256), norm_factors_case(24001, 128), fourier_case(24001, false),
                          fourier_case(24001, true)};
  for (const Sizes& sizes : kConvolutions) cases.push_back(convolution_case(sizes));
  return cases;
}

const bool kRegistered = register_cases(speech_cases);

}  // namespace
}  // namespace headrace::bench
