#include "ops/movement.h"

#include "ops/require.h"

namespace headrace {

TensorType Copy::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.count(1);
  return require.present(0);
}

TensorType Concat::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  TensorType part = require.present(0);
  require.that(axis >= 0 && axis < std::ssize(part.shape), "there is no such axis");
  int64_t total = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    part.shape[axis] = require.rank(i, part.rank()).shape[axis];
    require.type(i, part);
    total += part.shape[axis];
  }
  part.shape[axis] = total;
  return part;
}

TensorType Pad::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  TensorType result = require.rank(0, before.size());
  require.that(after.size() == before.size(), "each axis needs two amounts");
  for (size_t axis = 0; axis < result.rank(); ++axis) {
    require.that(before[axis] >= 0 && after[axis] >= 0, "padding cannot be negative");
    result.shape[axis] += before[axis] + after[axis];
  }
  return result;
}

TensorType Gather::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.count(2);
  const TensorType& table = require.rank(kTable, 2);
  const TensorType& indices = require.rank(kIndices, 1);
  require.that(indices.dtype == DType::kInt64, "indices must be int64");
  return {table.dtype, {indices.shape[0], table.shape[1]}};
}

}  // namespace headrace
