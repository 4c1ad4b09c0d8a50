#include "ops/rotary.h"

#include "ops/require.h"

namespace headrace {

TensorType Rotary::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(4);
  const TensorType& x = require.floats(kX, 4);
  const Shape& shape = x.shape;
  require.that(shape[3] % 2 == 0, "a head must be made of pairs");
  require.that(norm_heads == 0 || norm_heads == 1 || norm_heads == shape[2], "a norm spans one head or all");
  for (const size_t table : {kOwn, kOther}) {
    const int64_t batch = require.rank(table, 3).shape[0] == 1 ? 1 : shape[0];
    require.type(table, {DType::kFloat32, {batch, shape[1], shape[3]}});
  }
  require.type_if_present(kWeight, {x.dtype, {norm_heads * shape[3]}});
  return x;
}

}  // namespace headrace
