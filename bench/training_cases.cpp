// The kernels of a training step other than attention, at the sizes of Stable Diffusion.
#include <fmt/format.h>

#include "cases.h"
#include "gradients/slopes.h"

namespace headrace::bench {
namespace {

constexpr int64_t kBatches[] = {1, 4};
constexpr int64_t kGroups = 32;

struct Layer {
  int64_t side, in, out;  // `side` is that of the result.
  int64_t stride = 1;
};

constexpr Layer kConvolutions[] = {{64, 4, 320},      {64, 320, 4},      {64, 320, 320},  {64, 640, 320},
                                   {64, 640, 640},    {32, 640, 640},    {32, 1280, 640}, {32, 1280, 1280},
                                   {16, 1280, 1280},  {16, 2560, 1280},  {8, 1280, 1280}, {8, 2560, 1280},
                                   {32, 320, 320, 2}, {8, 1280, 1280, 2}};

struct Matrix {
  int64_t rows, in, out;
};

constexpr Matrix kLinears[] = {{4096, 320, 320},   {4096, 320, 960},  {4096, 320, 2560}, {4096, 1280, 320},
                               {1024, 640, 640},   {1024, 640, 5120}, {1024, 2560, 640}, {256, 1280, 1280},
                               {256, 1280, 10240}, {256, 5120, 1280}, {77, 768, 320},    {77, 768, 1280},
                               {1, 1280, 1280}};
constexpr Matrix kLoraFactors[] = {
    {4096, 640, 16}, {4096, 16, 640}, {1024, 1280, 16}, {1024, 16, 1280}, {77, 2048, 16}};

// Pixels, then channels.
constexpr Size2d kImages[] = {{4096, 320}, {4096, 640}, {1024, 640}, {1024, 1920}, {256, 1280}, {64, 1280}};
constexpr Size2d kTokens[] = {{4096, 320}, {1024, 640}, {256, 1280}};

Case linear_case(std::string_view workload, DType dtype, int64_t rows, const Matrix& sizes) {
  return {fmt::format("training/weight_gradient/{}/{}x{}x{}", workload, rows, sizes.in, sizes.out),
          WeightGradient{},
          {dense(dtype, {1, 1, rows, sizes.in}), dense(dtype, {1, 1, rows, sizes.out})},
          2.0 * static_cast<double>(rows * sizes.in * sizes.out)};
}

Case convolution_case(DType dtype, int64_t batch, const Layer& layer) {
  const int64_t side = layer.side * layer.stride;
  return {fmt::format("training/weight_gradient/3x3/{}x{}x{}x{}{}", batch, side, layer.in, layer.out,
                      layer.stride > 1 ? "/strided" : ""),
          WeightGradient{.taps = {3, 3}, .stride = {layer.stride, layer.stride}, .pad_before = {1, 1}},
          {dense(dtype, {batch, side, side, layer.in}), dense(dtype, {batch, layer.side, layer.side, layer.out})},
          18.0 * static_cast<double>(batch * layer.side * layer.side * layer.in * layer.out)};
}

std::vector<Case> weight_gradient_cases(DType dtype) {
  std::vector<Case> cases;
  for (const int64_t batch : kBatches) {
    for (const Layer& layer : kConvolutions) cases.push_back(convolution_case(dtype, batch, layer));
    for (const Matrix& sizes : kLinears) cases.push_back(linear_case("linear", dtype, batch * sizes.rows, sizes));
  }
  for (const Matrix& sizes : kLoraFactors) cases.push_back(linear_case("lora", dtype, sizes.rows, sizes));
  return cases;
}

// dy times a weight: as it lies, and as a Linear on a turned copy would.
std::vector<Case> input_gradient_cases(DType dtype) {
  constexpr Matrix kFrozen[] = {{4096, 640, 640},   {4096, 640, 5120}, {1024, 1280, 1280}, {1024, 1280, 10240},
                                {1024, 5120, 1280}, {4096, 16, 640},   {1024, 16, 1280},   {1024, 1280, 16}};
  std::vector<Case> cases;
  for (const auto& [rows, in, out] : kFrozen) {
    const std::string name = fmt::format("training/input_gradient/{}x{}x{}", rows, in, out);
    const auto flops = static_cast<double>(2 * rows * in * out);
    cases.push_back({name, MatMul{}, {dense(dtype, {1, 1, rows, out}), dense(dtype, {1, 1, out, in})}, flops});
    cases.push_back({name + "/copy",
                     Linear{},
                     {dense(dtype, {rows, out}), dense(dtype, {in, out}), std::nullopt, std::nullopt},
                     flops});
  }
  return cases;
}

std::vector<Case> cast_cases(DType dtype) {
  std::vector<Case> cases;
  for (const Shape& shape : {Shape{320, 320, 3, 3}, {1280, 2560, 3, 3}, {1280, 1280, 1, 1}, {10240, 1280, 1, 1}}) {
    for (const DType from : {DType::kFloat32, dtype}) {
      for (const bool transposed : {false, true}) {
        if (from == dtype && !transposed && shape[2] == 1) continue;
        cases.push_back({fmt::format("training/pack_weight/{}/{}{}", name_of(from), fmt::join(shape, "x"),
                                     transposed ? "/turned" : ""),
                         PackWeight{.dtype = dtype, .transposed = transposed},
                         {dense(from, shape)}});
      }
    }
  }
  cases.push_back({"training/grouped_cast/128x1280", GroupedCast{.dtype = dtype},
                   std::vector<std::optional<Layout>>(GroupedCast::kMaxParts, dense(DType::kFloat32, {1280}))});
  return cases;
}

std::vector<Case> elementwise_cases(DType dtype) {
  using build::Term;
  const Opcode round = dtype == DType::kBFloat16 ? Opcode::kRoundToBFloat16 : Opcode::kRoundToFloat16;
  const Layout x = dense(dtype, {1024, 5120});
  const auto written = [&](auto write) {
    Graph graph;
    const Value a = graph.add_input(x), b = graph.add_input(x), c = graph.add_input(x);
    return graph[build::formula(graph, dtype, write, a, b, c)].op;
  };
  const auto geglu = [&](Term value, Term gate, Term) { return value * call(round, call(Opcode::kGelu, gate)); };
  const auto slope = [&](Term dy, Term value, Term gate) {
    return gradients::through(Activation::kGelu, call(round, dy * value), gate);
  };
  return {{"training/elementwise/cast/1024x5120", Elementwise{.result = x.type()}, {dense(DType::kFloat32, x.shape)}},
          {"training/elementwise/geglu/1024x5120", written(geglu), {x, x}},
          {"training/elementwise/geglu_slope/1024x5120", written(slope), {x, x, x}}};
}

std::vector<Case> sum_and_norm_cases(DType dtype) {
  std::vector<Case> cases;
  const auto add = [&](const Op& op, std::vector<std::optional<Layout>> operands) {
    const Shape shape = operands[0].value().shape;
    cases.push_back({fmt::format("training/{}/{}", name_of(op), fmt::join(shape, "x")), op, std::move(operands)});
  };
  add(ColumnSums{}, {dense(DType::kFloat32, {1, 128, 1280})});
  for (const int64_t batch : kBatches) {
    for (const auto& [tokens, width] : kTokens) {
      const int64_t rows = batch * tokens;
      const Layout x = dense(dtype, {rows, width});
      for (const int64_t widening : {1, 8}) add(ColumnSums{}, {dense(dtype, {1, rows, widening * width})});
      add(LayerNormSums{.part_rows = ceil_div(rows, 128)}, {x, x});
      add(LayerNormGradient{}, {x, x, dense(dtype, {width}), x});
    }
    for (const auto& [pixels, channels] : kImages) {
      const Layout x = dense(dtype, {batch, pixels, channels});
      const Layout affine = dense(dtype, {channels});
      const Layout moments = dense(DType::kFloat32, {batch, 1, kGroups, GroupMoments::kMomentCount});
      add(GroupMoments{.groups = kGroups}, {x});
      add(GroupNormSums{.groups = kGroups, .activation = Activation::kSilu}, {x, x, affine, affine, moments});
      add(GroupNormGradient{.groups = kGroups, .activation = Activation::kSilu},
          {x, x, affine, affine, moments, dense(DType::kFloat32, {batch, 2, channels}), x});
    }
  }
  return cases;
}

const bool kRegistered = register_cases(weight_gradient_cases) && register_cases(input_gradient_cases) &&
                         register_cases(cast_cases) && register_cases(elementwise_cases) &&
                         register_cases(sum_and_norm_cases);

}  // namespace
}  // namespace headrace::bench
