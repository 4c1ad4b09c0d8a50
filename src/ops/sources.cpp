#include "ops/sources.h"

#include <algorithm>

#include "ops/require.h"

namespace headrace {

TensorType Input::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(0);
  require.that(layout.strides.size() == layout.rank() &&
                   std::ranges::all_of(layout.strides, [](int64_t stride) { return stride >= 0; }),
               "each axis needs a stride that is not negative");
  return layout.type();
}

TensorType Number::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(0);
  require.that(dtype == DType::kFloat32 || dtype == DType::kFloat64 || dtype == DType::kInt64,
               "a number is float32, float64 or int64");
  return {dtype, {}};
}

TensorType Iota::infer(OperandTypes operands) const {
  Require(kName, operands).count(0);
  return {DType::kInt64, {length}};
}

}  // namespace headrace
