// Convolutions and pooling.
#include <limits>

#include "graph/layers.h"
#include "graph/signal_layers.h"
#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

// Keeps every product of a size and an attribute far from overflow.
constexpr int64_t kLargestAttribute = int64_t{1} << 20;

Dims bounded(const NetworkNode& node, std::string_view name, int64_t count, int64_t least) {
  const Dims items = node.integers(name, Dims::filled(count, least));
  if (items.size() != count ||
      std::ranges::any_of(items, [&](int64_t item) { return item < least || item > kLargestAttribute; })) {
    throw ShapeError("The attribute " + std::string(name) + " has the wrong length, or a number out of range.");
  }
  return items;
}

// How a window moves along each axis after the batch and the channels.
struct Window {
  Dims taps, strides, dilations, before, after;
  std::string_view auto_pad;

  Window(const NetworkNode& node, const Dims& taps)
      : taps(taps),
        strides(bounded(node, "strides", taps.size(), 1)),
        dilations(bounded(node, "dilations", taps.size(), 1)),
        auto_pad(node.text("auto_pad", "NOTSET")) {
    expect(auto_pad == "NOTSET" || auto_pad == "VALID" || keeps_size(), "Its auto_pad is unknown.");
    const Dims pads = auto_pad == "NOTSET" ? bounded(node, "pads", 2 * count(), 0) : Dims::filled(2 * count(), 0);
    before = pads.part(0, count());
    after = pads.from(count());
  }

  int64_t count() const { return taps.size(); }
  int64_t reach(int64_t axis) const { return (taps[axis] - 1) * dilations[axis] + 1; }
  bool keeps_size() const { return auto_pad == "SAME_UPPER" || auto_pad == "SAME_LOWER"; }
  void share_padding(int64_t axis, int64_t total) {
    before[axis] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    after[axis] = total - before[axis];
  }
  void pad_to_keep_size(const Tensor& x) {
    for (int64_t axis = 0; keeps_size() && axis < count(); ++axis) {
      const int64_t size = x.size(2 + axis);
      share_padding(axis, std::max<int64_t>(round_up(size, strides[axis]) - strides[axis] + reach(axis) - size, 0));
    }
  }
};

Window window_of_weight(Call& call) {
  const Tensor& weight = call.in(1);
  expect((weight.rank() == 3 || weight.rank() == 4) && call.in(0).rank() == weight.rank(),
         "Only convolutions of one or two axes are supported, with as many in the input as in the weight.");
  expect(weight.elements() > 0, "The weight is empty.");
  return {call.node(), weight.shape().from(2)};
}

int64_t group_count(Call& call) {
  const int64_t groups = call.node().integer("group", 1);
  expect(groups >= 1 && groups <= kLargestAttribute && call.in(1).size(0) % groups == 0,
         "The channels do not divide into the groups.");
  return groups;
}

Size2d pair(const Dims& items) { return {items[0], items[1]}; }

Tensor convolve(Call& call, Value x, const Tensor& weight, const Window& window, bool transposed = false) {
  Graph& graph = call.graph();
  const Value weights = call.value(weight);
  const Value bias = call.value(call.optional(2));
  if (window.count() == 2) {
    return call.wrap(build::conv2d(graph, x, weights, bias,
                                   {.stride = pair(window.strides),
                                    .dilation = pair(window.dilations),
                                    .pad_before = pair(window.before),
                                    .pad_after = pair(window.after),
                                    .groups = group_count(call),
                                    .allow_tf32 = call.allow_tf32}));
  }
  return call.wrap(build::conv1d(graph, x, weights, bias,
                                 {.stride = window.strides[0],
                                  .dilation = window.dilations[0],
                                  .pad_before = window.before[0],
                                  .pad_after = window.after[0],
                                  .groups = group_count(call),
                                  .transposed = transposed,
                                  .allow_tf32 = call.allow_tf32}));
}

Tensor conv(Call& call) {
  Window window = window_of_weight(call);
  window.pad_to_keep_size(call.in(0));
  Value x = call.value(call.in(0));
  const Node& source = call.graph()[x];
  if (const auto* pad = source.as<Pad>();
      pad != nullptr && pad->before[0] + pad->before[1] + pad->after[0] + pad->after[1] == 0) {
    for (int64_t axis = 0; axis < window.count(); ++axis) {
      window.before[axis] += pad->before[2 + axis];
      window.after[axis] += pad->after[2 + axis];
    }
    x = source.operands[0];
  }
  return convolve(call, x, call.in(1), window);
}

// Zeros go between the pixels, and an ordinary convolution runs over them with the weight turned around.
Tensor transpose_through_zeros(Call& call, Window window) {
  Tensor x = call.in(0);
  Tensor weight = call.in(1);
  const Tensor zero = Tensor::filled(x.dtype(), {}, 0);
  for (int64_t i = 0; i < window.count(); ++i) {
    const int64_t axis = 2 + i;
    const Dims shape = x.shape();
    Dims spread = shape;
    spread.insert(axis + 1, 1);
    const Dims none = Dims::filled(spread.size(), 0);
    x = call.pad(call.reshape(x, spread), none, none.with(axis + 1, window.strides[i] - 1), zero);
    x = call.reshape(x, shape.with(axis, shape[axis] * window.strides[i]));
    const int64_t front = window.reach(i) - 1 - window.before[i];
    const int64_t back = window.reach(i) - window.strides[i] - window.after[i];
    window.before[i] = std::max<int64_t>(front, 0);
    window.after[i] = std::max<int64_t>(back, 0);
    const int64_t cropped = window.before[i] - front;
    x = call.slice(x, axis, cropped, x.size(axis) - cropped - (window.after[i] - back));
    window.strides[i] = 1;
    weight = call.slice(weight, axis, window.taps[i] - 1, window.taps[i], -1);
  }
  const int64_t groups = group_count(call);
  const int64_t in = weight.size(0) / groups;
  const int64_t out = weight.size(1);
  weight = call.move_axis(call.reshape(weight, Dims{groups, in, out} + window.taps), 2, 1);
  weight = call.reshape(weight, Dims{groups * out, in} + window.taps);
  return convolve(call, call.value(x), weight, window);
}

Tensor conv_transpose(Call& call) {
  const NetworkNode& node = call.node();
  const Tensor& x = call.in(0);
  Window window = window_of_weight(call);
  const Dims extra = bounded(node, "output_padding", window.count(), 0);
  const Dims sizes = node.integers("output_shape");
  expect(sizes.empty() || (sizes.size() == window.count() && sizes.elements() > 0), "Its output_shape does not fit.");
  for (int64_t i = 0; i < window.count(); ++i) {
    const int64_t whole = (x.size(2 + i) - 1) * window.strides[i] + window.reach(i) + extra[i];
    if (!sizes.empty() || window.keeps_size()) {
      const int64_t excess = whole - (sizes.empty() ? x.size(2 + i) * window.strides[i] : sizes[i]);
      window.share_padding(i, std::max<int64_t>(excess, 0));
      window.after[i] += std::min<int64_t>(excess, 0);
    }
    window.after[i] -= extra[i];
  }
  if (window.count() == 2) return transpose_through_zeros(call, window);
  return convolve(call, call.value(x), call.in(1), window, /*transposed=*/true);
}

// One axis at a time, as the maximum or the sum of shifted slices.
Tensor pool_by_slices(Call& call, Tensor x, const Window& window, const Dims& sizes, Opcode opcode, double filler) {
  for (int64_t i = 0; i < window.count(); ++i) {
    const int64_t axis = x.rank() - window.count() + i;
    const Dims none = Dims::filled(x.rank(), 0);
    const int64_t missing = (sizes[i] - 1) * window.strides[i] + window.reach(i) - window.before[i] - x.size(axis);
    const Tensor padded = call.pad(x, none.with(axis, window.before[i]), none.with(axis, std::max<int64_t>(missing, 0)),
                                   Tensor::filled(x.dtype(), {}, filler));
    for (int64_t tap = 0; tap < window.taps[i]; ++tap) {
      const Tensor part = call.slice(padded, axis, tap * window.dilations[i], sizes[i], window.strides[i]);
      x = tap == 0 ? part : call.apply(opcode, x, part);
    }
  }
  return x;
}

Dims pooled_sizes(const Tensor& x, const Window& window, bool rounds_up) {
  Dims sizes;
  for (int64_t i = 0; i < window.count(); ++i) {
    const int64_t slack = window.before[i] + x.size(2 + i) + window.after[i] - window.reach(i);
    expect(slack > (rounds_up ? -window.strides[i] : -1), "The window is larger than the padded input.");
    sizes.push_back((rounds_up ? ceil_div(slack, window.strides[i]) : slack / window.strides[i]) + 1);
    // No window starts in the padding at the end.
    if (rounds_up && (sizes[i] - 1) * window.strides[i] >= window.before[i] + x.size(2 + i)) --sizes[i];
  }
  return sizes;
}

template <Pool2d::Kind kKind>
Tensor pool(Call& call) {
  constexpr int64_t kMostTaps = 1024;
  const Tensor& x = call.in(0);
  expect(x.rank() >= 3 && call.node().find("kernel_shape") != nullptr, "It needs a kernel_shape, and an axis to pool.");
  Window window(call.node(), bounded(call.node(), "kernel_shape", x.rank() - 2, 1));
  expect(std::ranges::max(window.taps) <= kMostTaps, "A window may be at most 1024 long.");
  window.pad_to_keep_size(x);
  const bool rounds_up = call.node().integer("ceil_mode", 0) != 0 && window.auto_pad == "NOTSET";
  const Dims sizes = pooled_sizes(x, window, rounds_up);
  const bool counts_padding = call.node().integer("count_include_pad", 0) != 0;
  if (x.rank() == 4 && is_compute_float(x.dtype()) && x.elements() > 0 && !rounds_up &&
      window.dilations == Dims{1, 1} && window.before == window.after && 2 * window.before[0] <= window.taps[0] &&
      2 * window.before[1] <= window.taps[1] &&
      (kKind == Pool2d::Kind::kMax || counts_padding || window.before == Dims{0, 0})) {
    const Pool2d op{
        .kind = kKind, .window = pair(window.taps), .stride = pair(window.strides), .pad = pair(window.before)};
    return call.wrap(build::image_op(call.graph(), call.value(x), op));
  }
  const Tensor wide = x.dtype() == DType::kFloat64 ? x : call.cast(x, DType::kFloat32);
  if (kKind == Pool2d::Kind::kMax) {
    const double lowest = -std::numeric_limits<double>::infinity();
    return call.cast(pool_by_slices(call, wide, window, sizes, Opcode::kMax, lowest), x.dtype());
  }
  const Tensor sums = pool_by_slices(call, wide, window, sizes, Opcode::kAdd, 0);
  Dims counted = x.shape().from(2);
  for (int64_t i = 0; counts_padding && i < window.count(); ++i) {
    counted[i] += window.before[i] + window.after[i];
    window.before[i] = 0;
  }
  const Tensor counts = pool_by_slices(call, Tensor::filled(wide.dtype(), counted, 1), window, sizes, Opcode::kAdd, 0);
  return call.apply(Opcode::kDiv, {sums, counts}, x.dtype());
}

std::string refuse_conv(const NetworkNode& node) { return node.integers("kernel_shape").size() > 2 ? "in 3D" : ""; }

std::string refuse_max_pool(const NetworkNode& node) {
  return node.outputs.size() > 1 && node.outputs[1] != kNoSlot ? "with indices" : "";
}

constexpr Operator kOperators[] = {
    {"AveragePool", pool<Pool2d::Kind::kMean>,
     "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", Operator::Kind::kHeavy},
    {"Conv", conv, "auto_pad dilations group kernel_shape pads strides", Operator::Kind::kHeavy, refuse_conv},
    {"ConvTranspose", conv_transpose, "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
     Operator::Kind::kHeavy, refuse_conv},
    {"MaxPool", pool<Pool2d::Kind::kMax>, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
     Operator::Kind::kHeavy, refuse_max_pool},
};

}  // namespace

std::span<const Operator> convolutions() { return kOperators; }

}  // namespace headrace::onnx::operators
