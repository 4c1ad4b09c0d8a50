#include "ops/gradients.h"

#include "ops/attention.h"
#include "ops/norms.h"
#include "ops/require.h"

namespace headrace {
namespace {

// Checks the operands that both steps take, and returns the type of the sums.
TensorType group_norm_sums(const Require& require, int64_t groups) {
  const TensorType& x = require.floats(GroupNormSums::kX, 3);
  require.type(GroupNormSums::kDy, x);
  require.affine(GroupNormSums::kWeight, 2, x);
  require.that(groups >= 1 && x.shape[2] % groups == 0, "the groups must divide the channels");
  require.type(GroupNormSums::kMoments, {DType::kFloat32, {x.shape[0], 1, groups, GroupMoments::kMomentCount}});
  return {DType::kFloat32, {x.shape[0], 2, x.shape[2]}};
}

}  // namespace

TensorType Detach::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.count(1);
  return require.present(0);
}

TensorType PackWeight::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  require.that(is_compute_float(dtype), "the result must be a compute float");
  return {dtype, permuted(require.floats(0, 4).shape, transposed ? Axes{1, 2, 3, 0} : Axes{0, 2, 3, 1})};
}

TensorType GroupedCast::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.that(!operands.empty() && operands.size() <= kMaxParts, "there are too many parts, or none");
  require.that(is_compute_float(dtype), "the result must be a compute float");
  int64_t length = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    const TensorType& part = require.rank(i, 1);
    require.that(part.dtype == DType::kFloat32 && part.shape[0] % kLengthMultiple == 0, "a part is no whole vector");
    length += part.shape[0];
  }
  return {dtype, {length}};
}

TensorType WeightGradient::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(2);
  const TensorType& x = require.floats(kX, 4);
  const TensorType& dy = require.floats(kDy, 4);
  require.that(dy.dtype == x.dtype && dy.shape[0] == x.shape[0], "x and dy must share their dtype and batch");
  require.that(dtype == x.dtype || dtype == DType::kFloat32, "the result must be float32 or of x's dtype");
  for (size_t axis = 0; axis < 2; ++axis) {
    require.that(taps[axis] >= 1 && stride[axis] >= 1 && dilation[axis] >= 1 && pad_before[axis] >= 0,
                 "the window is out of range");
  }
  return {dtype, {dy.shape[3], x.shape[3] * taps[0] * taps[1]}};
}

TensorType ColumnSums::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  require.that(is_compute_float(dtype), "the result must be a compute float");
  const Shape& x = require.floats(0, 3).shape;
  return {dtype, {x[0], x[2]}};
}

TensorType GroupNormSums::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(5);
  return group_norm_sums(require, groups);
}

TensorType GroupNormGradient::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(7);
  require.type(kSums, group_norm_sums(require, groups));
  require.type_if_present(kResidual, require.present(kX));
  return require.present(kX);
}

TensorType LayerNormSums::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(2);
  const TensorType& x = require.floats(kX, 2);
  require.type(kDy, x);
  require.that(part_rows >= 1, "a part must have a row");
  return {DType::kFloat32, {ceil_div(x.shape[0], part_rows), 2, x.shape[1]}};
}

TensorType LayerNormGradient::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.count(4);
  const TensorType& x = require.floats(kX, 2);
  require.type(kDy, x);
  require.affine(kWeight, 1, x);
  require.type_if_present(kResidual, x);
  return x;
}

TensorType AttentionGradient::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(6);
  const TensorType result = Attention{.scale = scale, .causal = causal}.infer(operands.first(kResult));
  require.type(kResult, result);
  require.type(kDy, result);
  const Shape& query = result.shape;
  return {result.dtype, {query[0] * (query[1] + 2 * require.present(kKey).shape[1]), query[2], query[3]}};
}

}  // namespace headrace
