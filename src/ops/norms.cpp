#include "ops/norms.h"

#include "ops/require.h"

namespace headrace {
namespace {

template <class Norm>
const TensorType& normalised(const Require& require, size_t rank) {
  require.count(3);
  const TensorType& x = require.floats(Norm::kX, rank);
  require.type_if_present(Norm::kWeight, {x.dtype, {x.shape.back()}});
  require.type_if_present(Norm::kBias, {x.dtype, {x.shape.back()}});
  return x;
}

}  // namespace

TensorType GroupNorm::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  const TensorType& x = normalised<GroupNorm>(require, 3);
  require.that(groups >= 1 && x.shape[2] % groups == 0, "the groups must divide the channels");
  return x;
}

TensorType LayerNorm::infer(OperandTypes operands) { return normalised<LayerNorm>(Require(kName, operands), 2); }

}  // namespace headrace
