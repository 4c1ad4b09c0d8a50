#include "ops/signals.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/require.h"

namespace headrace {
namespace {

const TensorType& float32s(const Require& require, size_t operand, size_t rank) {
  const TensorType& type = require.rank(operand, rank);
  require.that(type.dtype == DType::kFloat32, "operands must be float32");
  return type;
}

TensorType float32(Shape shape) { return {DType::kFloat32, std::move(shape)}; }

}  // namespace

TensorType Conv1d::infer(OperandTypes operands) const {
  constexpr int64_t kLargestAttribute = int64_t{1} << 24;  // Keeps the products below from overflowing.
  const Require require(kName, operands);
  require.count(kOperandCount);
  const Shape& x = float32s(require, kX, 3).shape;
  const Shape& weight = float32s(require, kWeight, 3).shape;
  require.that(groups >= 1 && weight[0] % groups == 0 && weight[1] * groups == x[2],
               "the channels do not match the weight and the groups");
  require.that(stride >= 1 && dilation >= 1 && pad_before >= 0 && pad_after >= (transposed ? -kLargestAttribute : 0) &&
                   std::max({stride, dilation, pad_before, pad_after}) <= kLargestAttribute,
               "bad stride, dilation or padding");
  const int64_t reach = (weight[2] - 1) * dilation + 1;
  const int64_t padding = pad_before + pad_after;
  require.that(transposed || x[1] + padding >= reach, "the window is longer than the padded input");
  const int64_t length = transposed ? (x[1] - 1) * stride + reach - padding : (x[1] + padding - reach) / stride + 1;
  TensorType result = float32({x[0], length, weight[0]});
  require.that((operands[kFrequency] == nullptr) == (operands[kAmplitude] == nullptr), "a snake needs two operands");
  require.type_if_present(kBias, float32({weight[0]}));
  require.type_if_present(kFactors, float32({x[0], NormFactors::kRowCount, x[2]}));
  require.type_if_present(kFrequency, float32({x[2]}));
  require.type_if_present(kAmplitude, float32({x[2]}));
  require.type_if_present(kResidual, result);
  require.type_if_present(kAddend, result);
  return result;
}

TensorType NormFactors::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.count(3);
  const Shape& x = float32s(require, kX, 3).shape;
  require.type_if_present(kGain, float32({x[0], x[2]}));
  require.type_if_present(kShift, float32({x[0], x[2]}));
  return float32({x[0], kRowCount, x[2]});
}

TensorType Lstm::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  const size_t directions = operands.size() > kOperandsPerDirection ? 2 : 1;
  require.count(directions * kOperandsPerDirection);
  require.that(std::ranges::is_permutation(std::array{input_gate, forget_gate, cell_gate, output_gate},
                                           std::array<int64_t, 4>{0, 1, 2, 3}),
               "each gate needs a quarter of its own");
  const Shape& gates = float32s(require, kGates, 3).shape;
  const int64_t size = float32s(require, kWeight, 2).shape[1];
  for (size_t direction = 0; direction < directions; ++direction) {
    require.type(operand(direction, kGates), float32({gates[0], gates[1], 4 * size}));
    require.type(operand(direction, kWeight), float32({4 * size, size}));
    require.type_if_present(operand(direction, kBias), float32({4 * size}));
    require.type_if_present(operand(direction, kHidden), float32({gates[1], size}));
    require.type_if_present(operand(direction, kCell), float32({gates[1], size}));
  }
  return float32({gates[0] + 1, gates[1], static_cast<int64_t>(directions) * size});
}

TensorType ResizeLinear::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  const Shape& x = float32s(require, 0, 3).shape;
  require.that(multiplier >= 0 && divisor > 0 && std::isfinite(multiplier + centre),
               "the scale must be positive and finite");
  return float32({x[0], size, x[2]});
}

TensorType CumulativeSum::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.count(1);
  const TensorType& x = require.rank(0, 3);
  require.that(x.dtype == DType::kFloat32 || x.dtype == DType::kInt64, "x must be float32 or int64");
  return x;
}

TensorType Noise::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  require.type(0, {DType::kInt64, {}});
  return float32({length});
}

}  // namespace headrace
