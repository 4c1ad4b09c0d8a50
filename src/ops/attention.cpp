#include "ops/attention.h"

#include "ops/require.h"

namespace headrace {

TensorType Attention::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(4);
  const TensorType& query = require.floats(kQuery, 4);
  TensorType key = query;
  key.shape[1] = require.rank(kKey, 4).shape[1];
  require.type(kKey, key);
  require.type(kValue, key);
  require.that(query.shape[3] <= kMaxHeadSize, "heads can be at most 512 wide");
  if (const TensorType* mask = operands[kMask]) {
    require.that(!causal, "causal attention takes no mask");
    require.type(kMask, {mask->dtype == DType::kBool ? DType::kBool : query.dtype,
                         {query.shape[0], query.shape[2], query.shape[1], key.shape[1]}});
  }
  return query;
}

}  // namespace headrace
