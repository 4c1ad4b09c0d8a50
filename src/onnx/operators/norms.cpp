// Normalisations.
#include "graph/layers.h"
#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

using enum Opcode;

constexpr float kEpsilon = 1e-5F;

// It has x's sizes on the axes from `first` to `last`, and is broadcast along all the others.
bool runs_along(const Tensor& factor, const Tensor& x, int64_t first, int64_t last) {
  if (!factor) return true;
  if (factor.rank() > x.rank() || factor.dtype() != x.dtype()) return false;
  return Dims::filled(x.rank() - factor.rank(), 1) + factor.shape() ==
         Dims::filled(first, 1) + x.shape().part(first, last) + Dims::filled(x.rank() - last, 1);
}

Value flat_value(Call& call, const Tensor& x) { return x ? call.value(call.reshape(x, {x.elements()})) : kNoValue; }

Tensor affine(Call& call, Tensor y, const Tensor& scale, const Tensor& shift) {
  if (scale) y = call.apply(kMul, y, scale);
  return shift ? call.apply(kAdd, y, shift) : y;
}

Tensor over_last_axes(Call& call, const Tensor& x, int64_t first, const Tensor& scale, const Tensor& shift,
                      float epsilon) {
  if (x.elements() == 0) return affine(call, x, scale, shift);
  if (!runs_along(scale, x, first, x.rank())) {
    return affine(call, over_last_axes(call, x, first, {}, {}, epsilon), scale, shift);
  }
  if (!runs_along(shift, x, first, x.rank())) {
    return affine(call, over_last_axes(call, x, first, scale, {}, epsilon), {}, shift);
  }
  const Value weight = flat_value(call, scale);
  const Value bias = flat_value(call, shift);
  return call.wrap(
      build::layer_norm(call.graph(), call.value(x), weight, bias, x.rank() - first, {.epsilon = epsilon}));
}

Tensor in_groups(Call& call, const Tensor& x, int64_t groups, const Tensor& scale, const Tensor& shift, float epsilon) {
  if (x.elements() == 0) return x;
  const Value weight = flat_value(call, scale);
  const Value bias = flat_value(call, shift);
  return call.wrap(
      build::group_norm(call.graph(), call.value(x), weight, bias, {.groups = groups, .epsilon = epsilon}));
}

Tensor layer_norm(Call& call) {
  const Tensor& x = call.in(0);
  const int64_t first = checked_axis(call.node().integer("axis", -1), x.rank());
  const float epsilon = call.node().real("epsilon", kEpsilon);
  if (call.wants(1) || call.wants(2)) {
    const Dims axes = Dims::counting(x.rank()).from(first);
    const Tensor wide = call.cast(x, DType::kFloat32);
    const Tensor mean = call.reduce(wide, axes, Reduction::kMean);
    const Tensor centred = call.apply(kSub, wide, mean);
    const Tensor variance = call.reduce(call.apply(kMul, centred, centred), axes, Reduction::kMean);
    call.set(1, mean);
    call.set(2, call.apply(kPow, call.apply(kAdd, variance, epsilon), -0.5));
  }
  return over_last_axes(call, x, first, call.in(1), call.optional(2), epsilon);
}

int64_t channel_count(const Tensor& x) { return x.size(checked_axis(1, x.rank())); }

Tensor instance_norm(Call& call) {
  return in_groups(call, call.in(0), channel_count(call.in(0)), call.in(1), call.in(2),
                   call.node().real("epsilon", kEpsilon));
}

// Before opset 21 the scale and the shift have one number for each group.
Tensor group_norm(Call& call) {
  const int64_t channels = channel_count(call.in(0));
  const int64_t groups = call.node().integer("num_groups");
  expect(groups >= 1 && channels % groups == 0, "The channels do not divide into the groups.");
  const auto for_each_channel = [&](const Tensor& x) {
    return x.elements() == groups ? call.broadcast(call.reshape(x, {groups, 1}), {groups, channels / groups}) : x;
  };
  return in_groups(call, call.in(0), groups, for_each_channel(call.in(1)), for_each_channel(call.in(2)),
                   call.node().real("epsilon", kEpsilon));
}

Tensor batch_norm(Call& call) {
  const Tensor& x = call.in(0);
  const Dims shape = Dims{channel_count(x)} + Dims::filled(x.rank() - 2, 1);
  const auto statistic = [&](size_t index) {
    return call.cast(call.reshape(call.in(index), shape), x.dtype() == DType::kFloat64 ? x.dtype() : DType::kFloat32);
  };
  const Tensor deviation = call.apply(kSqrt, call.apply(kAdd, statistic(4), call.node().real("epsilon", kEpsilon)));
  const Tensor centred = call.apply(kSub, {x, statistic(3)}, deviation.dtype());
  return call.cast(affine(call, centred, call.apply(kDiv, statistic(1), deviation), statistic(2)), x.dtype());
}

std::string refuse_batch_norm(const NetworkNode& node) {
  return node.integer("training_mode", 0) != 0 || node.outputs.size() > 1 ? "in training mode" : "";
}

// (x - mean) / deviation * scale? + shift? over one axis. A scale for each channel shows that it is an instance norm,
// whose kernel reads channels-last signals as they lie.
Tensor normalize(Call& call) {
  const Tensor& x = call.in(0);
  const Tensor& scale = call.optional(1);
  const Tensor& shift = call.optional(2);
  const int64_t axis = checked_axis(call.node().integer("axis"), x.rank());
  const int64_t last = x.rank() - 1;
  const float epsilon = call.node().real("epsilon", kEpsilon);
  if (x.dtype() == DType::kFloat64) {
    const Tensor centred = call.apply(kSub, x, call.reduce(x, {axis}, Reduction::kMean));
    const Tensor variance = call.reduce(call.apply(kMul, centred, centred), {axis}, Reduction::kMean);
    return affine(call, call.apply(kDiv, centred, call.apply(kSqrt, call.apply(kAdd, variance, epsilon))), scale,
                  shift);
  }
  if (x.rank() == 3 && axis == 2 && scale && runs_along(scale, x, 1, 2) && runs_along(shift, x, 1, 2)) {
    return in_groups(call, x, x.size(1), scale, shift, epsilon);
  }
  if (axis == last) return over_last_axes(call, x, last, scale, shift, epsilon);
  const Tensor y = over_last_axes(call, call.move_axis(x, axis, last), last, {}, {}, epsilon);
  return affine(call, call.move_axis(y, last, axis), scale, shift);
}

constexpr Operator kOperators[] = {
    {"BatchNormalization", batch_norm, "epsilon momentum training_mode", Operator::Kind::kLight, refuse_batch_norm},
    {"GroupNormalization", group_norm, "epsilon num_groups stash_type", Operator::Kind::kHeavy},
    {"InstanceNormalization", instance_norm, "epsilon", Operator::Kind::kHeavy},
    {"LayerNormalization", layer_norm, "axis epsilon stash_type", Operator::Kind::kHeavy},
    {"headrace.Normalize", normalize, "axis epsilon", Operator::Kind::kHeavy},
};

}  // namespace

std::span<const Operator> norms() { return kOperators; }

}  // namespace headrace::onnx::operators
