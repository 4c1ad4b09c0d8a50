#include "ops/norms.h"

#include "ops/require.h"

namespace headrace {
namespace {

template <class Norm>
const TensorType& normalised(const Require& require, size_t rank) {
  const TensorType& x = require.floats(Norm::kX, rank);
  require.affine(Norm::kWeight, 2, x);
  return x;
}

TensorType moments_of(const Require& require, const Shape& x, int64_t strips, int64_t groups) {
  require.that(groups >= 1 && x[2] % groups == 0, "the groups must divide the channels");
  return {DType::kFloat32, {x[0], strips, groups, GroupMoments::kMomentCount}};
}

}  // namespace

TensorType GroupMoments::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  return moments_of(require, require.floats(0, 3).shape, 1, groups);
}

TensorType GroupNorm::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  const bool has_moments = operands.size() > kMoments;
  require.count(has_moments ? 4 : 3);
  const TensorType& x = normalised<GroupNorm>(require, 3);
  const TensorType moments = moments_of(require, x.shape, has_moments ? require.rank(kMoments, 4).shape[1] : 1, groups);
  if (has_moments) require.type(kMoments, moments);
  return x;
}

TensorType LayerNorm::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.count(3);
  return normalised<LayerNorm>(require, 2);
}

}  // namespace headrace
