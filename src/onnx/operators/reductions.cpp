// Ops that combine the elements along some axes.
#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

using enum Opcode;

Tensor without_axes(Call& call, const Tensor& reduced, const Dims& axes) {
  if (call.node().integer("keepdims", 1) != 0) return reduced;
  Dims shape;
  for (int64_t axis = 0; axis < reduced.rank(); ++axis) {
    if (!axes.contains(axis)) shape.push_back(reduced.size(axis));
  }
  return call.reshape(reduced, shape);
}

// Older opsets give the axes as an attribute, newer ones as an input.
Tensor reduce_as_asked(Call& call, const Tensor& x, Reduction reduction) {
  Dims axes = checked_axes(call.optional(1) ? call.integers(1) : call.node().integers("axes"), x.rank());
  if (axes.empty() && call.node().integer("noop_with_empty_axes", 0) == 0) axes = Dims::counting(x.rank());
  return axes.empty() ? x : without_axes(call, call.reduce(x, axes, reduction), axes);
}

template <Reduction kReduction>
Tensor reduce(Call& call) {
  return reduce_as_asked(call, call.in(0), kReduction);
}

Tensor length(Call& call) {
  const Tensor x = call.in(0).dtype() == DType::kFloat64 ? call.in(0) : call.cast(call.in(0), DType::kFloat32);
  const Tensor squares = reduce_as_asked(call, call.apply(kMul, x, x), Reduction::kSum);
  return call.cast(call.apply(kSqrt, squares), call.in(0).dtype());
}

Tensor flipped(Call& call, const Tensor& x, int64_t axis) {
  return call.slice(x, axis, x.size(axis) - 1, x.size(axis), -1);
}

template <bool kLeast>
Tensor position_of_extreme(Call& call) {
  Tensor x = call.in(0);
  const int64_t axis = checked_axis(call.node().integer("axis", 0), x.rank());
  const bool from_end = call.node().integer("select_last_index", 0) != 0;
  if (kLeast && is_float(x.dtype())) x = call.apply(kNeg, x);
  // Unlike -x, this reverses the order of all integers.
  if (kLeast && !is_float(x.dtype())) x = call.apply(kSub, Tensor::filled(DType::kInt64, {}, -1), x);
  Tensor y = call.reduce(from_end ? flipped(call, x, axis) : x, {axis}, Reduction::kArgMax);
  if (from_end) y = call.apply(kSub, Tensor::filled(DType::kInt64, {}, static_cast<double>(x.size(axis) - 1)), y);
  return without_axes(call, y, {axis});
}

Tensor cumulative_sum(Call& call) {
  Tensor y = call.in(0);
  const int64_t axis = checked_axis(call.integer(1), y.rank());
  const bool reversed = call.node().integer("reverse", 0) != 0;
  if (reversed) y = flipped(call, y, axis);
  if (call.node().integer("exclusive", 0) != 0 && y.size(axis) > 0) {
    const Tensor zero = Tensor::filled(y.dtype(), y.shape().with(axis, 1), 0);
    y = call.concat(std::array{zero, call.slice(y, axis, 0, y.size(axis) - 1)}, axis);
  }
  y = call.cumulative_sum(y, axis);
  return reversed ? flipped(call, y, axis) : y;
}

Tensor softmax(Call& call) {
  return call.softmax(call.in(0), checked_axis(call.node().integer("axis", -1), call.in(0).rank()));
}

Tensor log_softmax(Call& call) {
  const Tensor x = call.in(0).dtype() == DType::kFloat64 ? call.in(0) : call.cast(call.in(0), DType::kFloat32);
  const Dims axes{checked_axis(call.node().integer("axis", -1), x.rank())};
  const Tensor zero = Tensor::filled(x.dtype(), {}, 0);
  const Tensor shifted = call.apply(kSub, x, call.reduce(x, axes, Reduction::kMax));
  // The maximum's own 1 is kept out of the sum, which would round a tiny rest away: log(1 + r) is softplus(log(r)).
  const Tensor is_top = call.apply(kEqual, shifted, zero);
  const Tensor ties = call.apply(kSub, call.reduce(is_top, axes, Reduction::kSum), 1);
  const Tensor lower = call.reduce(call.apply(kSub, call.apply(kExp, shifted), is_top), axes, Reduction::kSum);
  const Tensor log_sum = call.apply(kSoftplus, call.apply(kLog, call.apply(kAdd, lower, ties)));
  return call.apply(kSub, {shifted, log_sum}, call.in(0).dtype());
}

template <Reduction kReduction>
Tensor global_pool(Call& call) {
  expect(call.in(0).rank() >= 2, "It needs a batch and channels.");
  return call.reduce(call.in(0), Dims::counting(call.in(0).rank()).from(2), kReduction);
}

constexpr std::string_view kReduceAttributes = "axes keepdims noop_with_empty_axes";

constexpr Operator kOperators[] = {
    {"ArgMax", position_of_extreme<false>, "axis keepdims select_last_index"},
    {"ArgMin", position_of_extreme<true>, "axis keepdims select_last_index"},
    {"CumSum", cumulative_sum, "exclusive reverse"},
    {"GlobalAveragePool", global_pool<Reduction::kMean>},
    {"GlobalMaxPool", global_pool<Reduction::kMax>},
    {"LogSoftmax", log_softmax, "axis"},
    {"ReduceL2", length, kReduceAttributes},
    {"ReduceMax", reduce<Reduction::kMax>, kReduceAttributes},
    {"ReduceMean", reduce<Reduction::kMean>, kReduceAttributes},
    {"ReduceMin", reduce<Reduction::kMin>, kReduceAttributes},
    {"ReduceProd", reduce<Reduction::kProduct>, kReduceAttributes},
    {"ReduceSum", reduce<Reduction::kSum>, kReduceAttributes},
    {"Softmax", softmax, "axis"},
};

}  // namespace

std::span<const Operator> reductions() { return kOperators; }

}  // namespace headrace::onnx::operators
