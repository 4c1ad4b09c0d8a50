#include <fmt/format.h>

#include "cases.h"

namespace headrace::bench {
namespace {

enum class Epilogue : uint8_t { kBias, kResidual, kGeglu };

struct LinearSizes {
  std::string_view workload;
  int64_t rows, in, out;
  Epilogue epilogue = Epilogue::kBias;
};

constexpr LinearSizes kLinears[] = {
    {"sd15", 8192, 320, 320, Epilogue::kResidual},
    {"sd15", 8192, 320, 2560, Epilogue::kGeglu},
    {"sd15", 8192, 1280, 320, Epilogue::kResidual},
    {"sd15", 2048, 640, 640, Epilogue::kResidual},
    {"sd15", 2048, 640, 5120, Epilogue::kGeglu},
    {"sd15", 512, 1280, 1280, Epilogue::kResidual},
    {"sd15", 512, 1280, 10240, Epilogue::kGeglu},
    {"sd15", 512, 5120, 1280, Epilogue::kResidual},
    {"sdxl", 8192, 640, 640, Epilogue::kResidual},
    {"sdxl", 8192, 640, 5120, Epilogue::kGeglu},
    {"sdxl", 2048, 1280, 1280, Epilogue::kResidual},
    {"sdxl", 2048, 1280, 3840},
    {"sdxl", 2048, 1280, 10240, Epilogue::kGeglu},
    {"sdxl", 2048, 5120, 1280, Epilogue::kResidual},
    {"wan", 7920, 3072, 3072, Epilogue::kResidual},
    {"wan", 7920, 3072, 14336},
    {"wan", 7920, 14336, 3072, Epilogue::kResidual},
    {"batch16", 65536, 320, 320},
    {"batch16", 65536, 320, 2560},
    {"batch16", 65536, 2560, 320},
    {"batch16", 16384, 640, 5120},
};

struct ConvSizes {
  std::string_view workload;
  int64_t batch, side, in, out;
  bool upsample = false;
};

constexpr ConvSizes kConvolutions[] = {
    {"sd15", 2, 64, 4, 320},           {"sd15", 2, 64, 320, 320},     {"sd15", 2, 32, 640, 640},
    {"sd15", 2, 16, 1280, 1280},       {"sd15", 2, 8, 1280, 1280},    {"sd15", 2, 8, 2560, 1280},
    {"sdxl", 2, 128, 320, 320},        {"sdxl", 2, 64, 640, 640},     {"sdxl", 2, 32, 1280, 1280},
    {"sdxl", 2, 32, 1280, 1280, true}, {"vae", 1, 256, 512, 512},     {"vae", 1, 512, 256, 256},
    {"vae", 1, 512, 256, 256, true},   {"vae", 1, 1024, 128, 128},    {"vae", 1, 1024, 128, 3},
    {"batch16", 16, 64, 320, 320},     {"batch16", 16, 32, 640, 640}, {"batch16", 16, 16, 1280, 1280},
};

Case linear_case(const LinearSizes& sizes, DType dtype) {
  const auto [workload, rows, in, out, epilogue] = sizes;
  const bool gated = epilogue == Epilogue::kGeglu;
  return {.name = fmt::format("linear/{}/{}x{}x{}{}", workload, rows, in, out, gated ? "/geglu" : ""),
          .op = Linear{.activation = gated ? Activation::kGelu : Activation::kNone, .gated = gated},
          .operands = {dense(dtype, {rows, in}), dense(dtype, {out, in}), dense(dtype, {out}),
                       epilogue == Epilogue::kResidual ? std::optional(dense(dtype, {rows, out})) : std::nullopt},
          .flops = static_cast<double>(2 * rows * in * out)};
}

// 3x3, with TF32 allowed, as it is by default in PyTorch's convolutions.
Case conv_case(const ConvSizes& sizes, DType dtype) {
  const auto [workload, batch, side, in, out, upsample] = sizes;
  const int64_t pixels = batch * side * side * (upsample ? 4 : 1);
  return {.name = fmt::format("conv2d/{}/{}x{}x{}x{}x{}{}", workload, batch, side, side, in, out,
                              upsample ? "/upsample" : ""),
          .op = Conv2d{.pad_before = {1, 1}, .pad_after = {1, 1}, .upsample = upsample, .allow_tf32 = true},
          .operands = {dense(dtype, {batch, side, side, in}), dense(dtype, {out, in, 3, 3}), dense(dtype, {out}),
                       std::nullopt, std::nullopt},
          .flops = static_cast<double>(2 * pixels * 9 * in * out)};
}

std::vector<Case> product_cases(DType dtype) {
  std::vector<Case> cases;
  for (const LinearSizes& sizes : kLinears) cases.push_back(linear_case(sizes, dtype));
  for (const LinearSizes& sizes : kLinears) {
    if (sizes.workload != "wan") continue;
    Case& fp8 = cases.emplace_back(linear_case(sizes, dtype));
    fp8.name += "/fp8";
    std::get<Linear>(fp8.op).allow_fp8 = true;
  }
  for (const ConvSizes& sizes : kConvolutions) cases.push_back(conv_case(sizes, dtype));
  return cases;
}

const bool kRegistered = register_cases(product_cases);

}  // namespace
}  // namespace headrace::bench
