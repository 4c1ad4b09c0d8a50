#include "ops/reductions.h"

#include "ops/require.h"

namespace headrace {

TensorType Softmax::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.count(1);
  return require.floats(0, 2);
}

TensorType Reduce::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  const TensorType& x = require.rank(0, 3);
  require.that(is_compute_float(x.dtype) || (x.dtype == DType::kInt64 && kind != Kind::kMean),
               "this dtype cannot be reduced so");
  return {kind == Kind::kArgMax ? DType::kInt64 : x.dtype, {x.shape[0], x.shape[1]}};
}

}  // namespace headrace
