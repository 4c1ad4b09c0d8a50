#include "ops/views.h"

#include <algorithm>

#include "ops/require.h"

namespace headrace {

TensorType Reshape::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  const TensorType& x = require.present(0);
  if (element_count(shape) != x.elements()) require.fail(to_string(shape) + " has another number of elements");
  return {x.dtype, shape};
}

TensorType Permute::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  const TensorType& x = require.rank(0, order.size());
  require.that(std::ranges::is_permutation(order, identity_axes(order.size())), "each axis must be named once");
  return {x.dtype, permuted(x.shape, order)};
}

TensorType Slice::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  TensorType result = require.present(0);
  require.that(axis >= 0 && axis < std::ssize(result.shape), "there is no such axis");
  require.that(start >= 0 && step >= 1 && start + (length - 1) * step < result.shape[axis], "the range is outside");
  result.shape[axis] = length;
  return result;
}

TensorType Broadcast::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  const TensorType& x = require.present(0);
  if (broadcast_shapes(x.shape, shape) != shape) require.fail("it does not broadcast to " + to_string(shape));
  return {x.dtype, shape};
}

}  // namespace headrace
