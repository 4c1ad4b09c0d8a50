// Resize, one axis at a time.
#include <cmath>

#include "graph/signal_layers.h"
#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

struct AxisChange {
  int64_t axis, from, to;
  float scale;
};

std::string_view coordinates_of(const NetworkNode& node) {
  return node.text("coordinate_transformation_mode", "half_pixel");
}

// Where element `index` of the result lies on the input's axis.
float source_of(int64_t index, const AxisChange& change, std::string_view coordinates) {
  const auto position = static_cast<float>(index);
  const auto from = static_cast<float>(change.from);
  const auto to = static_cast<float>(change.to);
  if (coordinates == "asymmetric") return position / change.scale;
  if (coordinates == "align_corners") return change.to == 1 ? 0 : position * (from - 1) / (to - 1);
  if (coordinates == "pytorch_half_pixel" && change.to == 1) return 0;
  const float offset = coordinates == "half_pixel_symmetric" ? (from - to / change.scale) / 2 : 0;
  return offset + (position + 0.5F) / change.scale - 0.5F;
}

int64_t inside(float position, const AxisChange& change) {
  return position > 0 ? std::min(static_cast<int64_t>(std::min<float>(position, kMostElements)), change.from - 1) : 0;
}

Tensor nearest(Call& call, const Tensor& x, const AxisChange& change) {
  const std::string_view coordinates = coordinates_of(call.node());
  const std::string_view rounding = call.node().text("nearest_mode", "round_prefer_floor");
  const int64_t times = change.to / change.from;
  if (static_cast<float>(times) == change.scale && times * change.from == change.to &&
      (coordinates == "asymmetric" ? rounding == "floor"
                                   : coordinates != "align_corners" && rounding.starts_with("round"))) {
    Dims spread = x.shape();
    spread.insert(change.axis + 1, 1);
    const Tensor repeated = call.broadcast(call.reshape(x, spread), spread.with(change.axis + 1, times));
    return call.reshape(repeated, x.shape().with(change.axis, change.to));
  }
  const Tensor indices = Tensor::allocate(DType::kInt64, {change.to});
  for (int64_t i = 0; i < change.to; ++i) {
    const float source = source_of(i, change, coordinates);
    const float rounded = rounding == "floor"               ? std::floor(source)
                          : rounding == "ceil"              ? std::ceil(source)
                          : rounding == "round_prefer_ceil" ? std::floor(source + 0.5F)
                                                            : std::ceil(source - 0.5F);
    indices.data<int64_t>()[i] = inside(rounded, change);
  }
  return call.gather(x, indices, change.axis);
}

// Keys' cubic kernel.
float cubic_weight(float distance, float a) {
  return distance <= 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                       : ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

// A weighted sum of two or four gathered neighbours.
Tensor interpolate(Call& call, const Tensor& x, const AxisChange& change, bool cubic) {
  const NetworkNode& node = call.node();
  const int64_t taps = cubic ? 4 : 2;
  const int64_t taps_before = taps / 2 - 1;
  const float coefficient = node.real("cubic_coeff_a", -0.75F);
  const bool excludes_outside = cubic && node.integer("exclude_outside", 0) != 0;
  const Tensor indices = Tensor::allocate(DType::kInt64, {change.to, taps});
  const Tensor weights =
      Tensor::allocate(DType::kFloat32, Dims{change.to, taps} + Dims::filled(x.rank() - change.axis - 1, 1));
  for (int64_t i = 0; i < change.to; ++i) {
    const float source = source_of(i, change, coordinates_of(node));
    const std::span own(weights.data<float>() + i * taps, taps);
    float total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const float position = std::floor(source) + static_cast<float>(tap - taps_before);
      const int64_t index = indices.data<int64_t>()[i * taps + tap] = inside(position, change);
      own[tap] = cubic ? cubic_weight(std::abs(source - position), coefficient) : 1 - std::abs(source - position);
      if (excludes_outside && static_cast<float>(index) != position) own[tap] = 0;
      total += own[tap];
    }
    for (float& weight : own) weight /= excludes_outside ? total : 1;
  }
  const Tensor terms = call.apply(Opcode::kMul, call.gather(x, indices, change.axis), weights);
  return call.reshape(call.reduce(terms, {change.axis + 1}, Reduction::kSum), x.shape().with(change.axis, change.to));
}

Tensor resize_axis(Call& call, const Tensor& x, const AxisChange& change) {
  if (change.to == change.from && change.scale == 1) return x;
  if (change.to == 0 || x.elements() == 0) {
    expect(change.to == 0 || change.from > 0, "An empty axis cannot grow.");
    return Tensor::allocate(x.dtype(), x.shape().with(change.axis, change.to));
  }
  const std::string_view mode = call.node().text("mode", "nearest");
  if (mode == "nearest") return nearest(call, x, change);
  expect(is_float(x.dtype()), "Only floats can be interpolated.");
  const std::string_view coordinates = coordinates_of(call.node());
  const bool is_centred = coordinates == "half_pixel" || (coordinates == "pytorch_half_pixel" && change.to > 1);
  if (mode == "cubic" || !is_compute_float(x.dtype()) || !(is_centred || coordinates == "asymmetric")) {
    return interpolate(call, x, change, mode == "cubic");
  }
  const ResizeLinear op{.size = change.to, .centre = is_centred ? 0.5F : 0, .divisor = change.scale};
  return call.wrap(build::resize_linear(call.graph(), call.value(x), change.axis, op));
}

std::vector<AxisChange> changes_by_sizes(Call& call, const Dims& axes) {
  const Dims sizes = call.integers(3);
  expect(sizes.size() == axes.size() && sizes.elements() >= 0, "There must be one size for each axis.");
  std::vector<AxisChange> changes;
  for (int64_t i = 0; i < axes.size(); ++i) {
    const int64_t from = call.in(0).size(axes[i]);
    changes.push_back({axes[i], from, sizes[i], static_cast<float>(sizes[i]) / static_cast<float>(from)});
  }
  const std::string_view policy = call.node().text("keep_aspect_ratio_policy", "stretch");
  if (policy == "stretch" || changes.empty()) return changes;
  expect(call.in(0).elements() > 0, "An empty input has no aspect ratio.");
  const float scale = policy == "not_larger" ? std::ranges::min(changes, {}, &AxisChange::scale).scale
                                             : std::ranges::max(changes, {}, &AxisChange::scale).scale;
  for (AxisChange& change : changes) {
    change.scale = scale;
    change.to = std::llround(std::min<float>(scale * static_cast<float>(change.from), 2 * kMostElements));
  }
  return changes;
}

// Sizes are worked out in float32, as ONNX Runtime does: 300 * (1.0F / 300) is then 1.
std::vector<AxisChange> changes_by_scales(Call& call, const Dims& axes) {
  const Tensor scales = host::packed(call.fetch(call.in(2)), DType::kFloat32);
  expect(scales.elements() == axes.size(), "There must be one scale for each axis.");
  std::vector<AxisChange> changes;
  for (int64_t i = 0; i < axes.size(); ++i) {
    const int64_t from = call.in(0).size(axes[i]);
    const float scale = scales.data<float>()[i];
    const float size = static_cast<float>(from) * scale;
    expect(scale > 0 && size <= kMostElements, "A scale is not positive, or is far too large.");
    changes.push_back({axes[i], from, scale == 1 ? from : static_cast<int64_t>(size), scale});
  }
  return changes;
}

Tensor resize(Call& call) {
  Tensor y = call.in(0);
  const Dims axes = checked_axes(call.node().integers("axes", Dims::counting(y.rank())), y.rank());
  const bool by_sizes = call.optional(3) && call.in(3).elements() > 0;
  for (const AxisChange& change : by_sizes ? changes_by_sizes(call, axes) : changes_by_scales(call, axes)) {
    y = resize_axis(call, y, change);
  }
  return y;
}

std::string refuse_resize(const NetworkNode& node) {
  const auto unless_among = [&](std::string_view name, std::initializer_list<std::string_view> known) {
    const std::string_view given = node.text(name, *known.begin());
    return std::ranges::count(known, given) > 0 ? "" : "with " + std::string(name) + " " + printable(given);
  };
  for (const std::string& refusal :
       {unless_among("mode", {"nearest", "linear", "cubic"}),
        unless_among("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
        unless_among("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"}),
        unless_among("coordinate_transformation_mode",
                     {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"})}) {
    if (!refusal.empty()) return refusal;
  }
  return node.integer("antialias", 0) != 0 ? "with antialias" : "";
}

constexpr Operator kOperators[] = {
    {"Resize", resize,
     "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
     "keep_aspect_ratio_policy mode nearest_mode",
     Operator::Kind::kHeavy, refuse_resize},
};

}  // namespace

std::span<const Operator> resizing() { return kOperators; }

}  // namespace headrace::onnx::operators
