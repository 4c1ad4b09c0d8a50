// Matrix products.
#include "graph/layers.h"
#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

using enum Opcode;

// NumPy's matmul.
Tensor multiply(Call& call, const Tensor& a, const Tensor& b) {
  expect(a.rank() >= 1 && b.rank() >= 1, "It cannot multiply single numbers.");
  const Tensor left = a.rank() == 1 ? call.reshape(a, {1, a.size(0)}) : a;
  const Tensor right = b.rank() == 1 ? call.reshape(b, {b.size(0), 1}) : b;
  expect(left.shape().back() == right.size(right.rank() - 2), "The inner sizes differ.");
  Dims shape = broadcast_dims(left.shape().part(0, left.rank() - 2), right.shape().part(0, right.rank() - 2));
  if (a.rank() > 1) shape.push_back(a.size(a.rank() - 2));
  if (b.rank() > 1) shape.push_back(b.shape().back());
  if (shape.elements() == 0 || a.elements() == 0) return Tensor::filled(a.dtype(), shape, 0);
  return call.reshape(call.wrap(build::matmul(call.graph(), call.value(left), call.value(right), call.allow_tf32)),
                      shape);
}

Tensor matmul(Call& call) { return multiply(call, call.in(0), call.in(1)); }

Tensor gemm(Call& call) {
  const NetworkNode& node = call.node();
  const auto matrix = [&](size_t index, std::string_view transposes) {
    expect(call.in(index).rank() == 2, "It needs two matrices.");
    return node.integer(transposes, 0) != 0 ? call.permute(call.in(index), {1, 0}) : call.in(index);
  };
  const Tensor y = call.apply(kMul, multiply(call, matrix(0, "transA"), matrix(1, "transB")), node.real("alpha", 1));
  if (!call.optional(2) || node.real("beta", 1) == 0) return y;
  return call.apply(kAdd, y, call.broadcast(call.apply(kMul, call.in(2), node.real("beta", 1)), y.shape()));
}

// x [..., in], weight [out, in], bias [out]?
Tensor linear(Call& call) {
  const Tensor& x = call.in(0);
  const Tensor& weight = call.in(1);
  expect(x.rank() >= 1 && x.shape().back() == weight.size(1), "The inner sizes differ.");
  expect(x.rank() == call.node().integer("rank", x.rank()), "It needs two matrices.");
  if (x.elements() == 0) return Tensor::allocate(x.dtype(), x.shape().with(x.rank() - 1, weight.size(0)));
  return call.wrap(
      build::linear(call.graph(), call.value(x), call.value(weight), call.value(call.optional(2)), call.allow_tf32));
}

// softmax((query * query_scale?) (transposed_key * key_scale?) / divisor? + mask?) value, with the softmax on the last
// axis. It is one kernel if the scales are known numbers and the mask hides nothing.
Tensor attention(Call& call) {
  enum Input : size_t { kQuery, kKey, kValue, kQueryScale, kKeyScale, kDivisor, kMask };
  const Tensor& query = call.in(kQuery);
  const Tensor& key = call.in(kKey);
  const Tensor& value = call.in(kValue);
  const auto factor = [&](Input input) -> std::optional<double> {
    const Tensor& x = call.optional(input);
    return !x ? 1 : x.elements() == 1 && x.rank() <= 4 && !x->from_data ? Call::uniform_number(x) : std::nullopt;
  };
  const Tensor& mask = call.optional(kMask);
  if (query.rank() == 4 && key.rank() == 4 && query.elements() > 0 && key.elements() > 0 &&
      query.shape().with(2, key.size(3)) == value.shape() && key.shape().permuted({0, 1, 3, 2}) == value.shape() &&
      query.size(3) <= Attention::kMaxHeadSize && factor(kQueryScale) && factor(kKeyScale) && factor(kDivisor)) {
    const Dims scores = query.shape().with(3, key.size(3));
    const auto scale = static_cast<float>(*factor(kQueryScale) * *factor(kKeyScale) / *factor(kDivisor));
    if (scale > 0 && (!mask || (Call::uniform_number(mask) == 0 && broadcast_dims(scores, mask.shape()) == scores))) {
      return call.wrap(build::attention(call.graph(), call.value(query), call.value(call.permute(key, {0, 1, 3, 2})),
                                        call.value(value), kNoValue, {.scale = scale}));
    }
  }
  const auto with = [&](const Tensor& x, Opcode opcode, Input input) {
    return call.optional(input) ? call.apply(opcode, x, call.in(input)) : x;
  };
  const Tensor products = multiply(call, with(query, kMul, kQueryScale), with(key, kMul, kKeyScale));
  const Tensor scores = with(with(products, kDiv, kDivisor), kAdd, kMask);
  return multiply(call, call.softmax(scores, checked_axis(-1, scores.rank())), value);
}

constexpr Operator kOperators[] = {
    {"Gemm", gemm, "alpha beta transA transB", Operator::Kind::kHeavy},
    {"MatMul", matmul, "", Operator::Kind::kHeavy},
    {"headrace.Attention", attention, "", Operator::Kind::kHeavy},
    {"headrace.Linear", linear, "rank", Operator::Kind::kHeavy},
};

}  // namespace

std::span<const Operator> products() { return kOperators; }

}  // namespace headrace::onnx::operators
