#include "ops/products.h"

#include "ops/product_sum.h"
#include "ops/require.h"

namespace headrace {
namespace {

int64_t output_width(const Require& require, const TensorType& x, size_t weight, size_t bias) {
  const int64_t width = require.rank(weight, 2).shape[0];
  require.type(weight, {x.dtype, {width, x.shape[1]}});
  require.type_if_present(bias, {x.dtype, {width}});
  return width;
}

}  // namespace

TensorType Linear::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  const bool has_scale = operands.size() > kScale;
  require.count(has_scale ? 5 : 4);
  const TensorType& x = require.floats(kX, 2);
  const int64_t width = output_width(require, x, kWeight, kBias);
  require.that(!gated || width % 2 == 0, "a gated product needs an even width");
  TensorType result{x.dtype, {x.shape[0], gated ? width / 2 : width}};
  require.type_if_present(kResidual, result);
  if (has_scale) require.type(kScale, {x.dtype, {result.shape[1]}});
  return result;
}

TensorType GroupedLinear::infer(OperandTypes operands) {
  const Require require(kName, operands);
  require.that(operands.size() >= 3 && operands.size() % 2 == 1, "it takes x, then a weight and a bias for each part");
  const TensorType& x = require.floats(kX, 2);
  int64_t width = 0;
  for (size_t part = 0; part < parts(operands.size()); ++part) {
    width += output_width(require, x, weight(part), bias(part));
  }
  return {x.dtype, {x.shape[0], width}};
}

TensorType MatMul::infer(OperandTypes operands) {
  const Require require(kName, operands);
  if (!ProductSum::has_these(operands.size())) require.count(2);
  const TensorType& a = require.floats(kA, 4);
  const int64_t columns = require.rank(kB, 4).shape[3];
  require.type(kB, {a.dtype, {a.shape[0], a.shape[1], a.shape[3], columns}});
  TensorType result{a.dtype, {a.shape[0], a.shape[1], a.shape[2], columns}};
  if (ProductSum::has_these(operands.size())) {
    require.that(a.shape[0] == 1 && a.shape[1] == 1, "only one product can be added to a matrix");
    require.type(ProductSum::kAddend, result);
    require.type_if_present(ProductSum::kScale, {DType::kFloat32, {}});
  }
  return result;
}

}  // namespace headrace
