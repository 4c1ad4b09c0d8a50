// Ops that read a tensor's shape or rearrange its elements.
#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

// A bound that may count from the end, moved into [lowest, highest].
int64_t clamped(int64_t bound, int64_t size, int64_t lowest, int64_t highest) {
  return std::max(lowest, std::min(bound < 0 ? bound + size : bound, highest));
}

Tensor shape(Call& call) {
  const int64_t rank = call.in(0).rank();
  const int64_t start = clamped(call.node().integer("start", 0), rank, 0, rank);
  return Tensor::of(call.in(0).shape().part(start, clamped(call.node().integer("end", rank), rank, start, rank)));
}

Tensor size(Call& call) { return Tensor::of({call.in(0).elements()}).reshaped({}); }

Tensor reshape(Call& call) {
  const Tensor& x = call.in(0);
  Dims shape = call.integers(1);
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 0 || call.node().integer("allowzero", 0) != 0) continue;
    shape[axis] = x.size(checked_axis(axis, x.rank()));
  }
  if (int64_t* open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    *open = 1;
    expect(shape.elements() > 0, "A size of -1 cannot stand beside one of 0.");
    *open = x.elements() / shape.elements();
  }
  return call.reshape(x, shape);
}

Tensor flatten(Call& call) {
  const Dims& shape = call.in(0).shape();
  int64_t axis = call.node().integer("axis", 1);
  if (axis != shape.size()) axis = checked_axis(axis, shape.size());
  return call.reshape(call.in(0), {shape.part(0, axis).elements(), shape.from(axis).elements()});
}

Tensor squeeze(Call& call) {
  const Tensor& x = call.in(0);
  const Dims axes = call.optional(1) ? checked_axes(call.integers(1), x.rank()) : Dims{};
  Dims shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    expect(!axes.contains(axis) || x.size(axis) == 1, "Only an axis of size 1 can be dropped.");
    if (axes.empty() ? x.size(axis) != 1 : !axes.contains(axis)) shape.push_back(x.size(axis));
  }
  return call.reshape(x, shape);
}

Tensor unsqueeze(Call& call) {
  Dims shape = call.in(0).shape();
  Dims axes = checked_axes(call.integers(1), shape.size() + call.in(1).elements());
  std::sort(axes.begin(), axes.end());
  for (const int64_t axis : axes) shape.insert(axis, 1);
  return call.reshape(call.in(0), shape);
}

Tensor transpose(Call& call) {
  Dims reversed = Dims::counting(call.in(0).rank());
  std::reverse(reversed.begin(), reversed.end());
  return call.permute(call.in(0), call.node().integers("perm", reversed));
}

Tensor slice(Call& call) {
  Tensor y = call.in(0);
  const Dims starts = call.integers(1);
  const Dims ends = call.integers(2);
  const Dims axes = checked_axes(call.optional(3) ? call.integers(3) : Dims::counting(starts.size()), y.rank());
  const Dims steps = call.optional(4) ? call.integers(4) : Dims::filled(starts.size(), 1);
  expect(ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
         "There must be as many ends, axes and steps as starts.");
  for (int64_t i = 0; i < starts.size(); ++i) {
    const int64_t size = y.size(axes[i]);
    const int64_t step = std::clamp(steps[i], -kMostElements, kMostElements);
    expect(step != 0, "A step cannot be 0.");
    const int64_t start = clamped(starts[i], size, 0, step > 0 ? size : size - 1);
    const int64_t end = step > 0 ? clamped(ends[i], size, start, size) : clamped(ends[i], size, -1, start);
    y = call.slice(y, axes[i], start, size == 0 ? 0 : ceil_div(std::abs(end - start), std::abs(step)), step);
  }
  return y;
}

Tensor split(Call& call) {
  const Tensor& x = call.in(0);
  const int64_t axis = checked_axis(call.node().integer("axis", 0), x.rank());
  const auto count = std::ssize(call.node().outputs);
  const Tensor sizes = call.optional(1) ? host::packed(call.fetch(call.in(1)), DType::kInt64) : Tensor();
  expect(count == (sizes ? sizes.elements() : call.node().integer("num_outputs", count)),
         "There must be one output for each part.");
  Tensor first;
  int64_t start = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t left = x.size(axis) - start;
    const int64_t length = sizes ? sizes.data<int64_t>()[i] : std::min(ceil_div(x.size(axis), count), left);
    expect(length >= 0 && length <= left && (i + 1 < count || length == left), "The parts must add up to the axis.");
    const Tensor part = call.slice(x, axis, start, length);
    if (i == 0) first = part;
    call.set(i, part);
    start += length;
  }
  return first;
}

Tensor concat(Call& call) {
  const int64_t axis = checked_axis(call.node().integer("axis"), call.in(0).rank());
  std::vector<Tensor> parts;
  parts.reserve(call.input_count());
  for (size_t i = 0; i < call.input_count(); ++i) parts.push_back(call.in(i));
  return call.concat(parts, axis);
}

Tensor expand(Call& call) { return call.broadcast(call.in(0), broadcast_dims(call.in(0).shape(), call.integers(1))); }

Tensor tile(Call& call) {
  Tensor y = call.in(0);
  const Dims repeats = call.integers(1);
  expect(repeats.size() == y.rank(), "There must be one repeat for each axis.");
  for (int64_t axis = 0; axis < y.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    const Dims shape = y.shape();
    const Dims spread{shape.part(0, axis).elements(), 1, shape.from(axis).elements()};
    y = call.broadcast(call.reshape(y, spread), spread.with(1, repeats[axis]));
    y = call.reshape(y, shape.with(axis, Dims{shape[axis], repeats[axis]}.elements()));
  }
  return y;
}

// The elements of an axis that stand at `count` positions from `first` on, which lie outside it.
Tensor margin(Call& call, const Tensor& x, int64_t axis, int64_t first, int64_t count, std::string_view mode) {
  const int64_t size = x.size(axis);
  expect(size > 0, "An empty axis can be padded only with a constant.");
  const int64_t period = mode == "wrap" ? size : std::max<int64_t>(2 * size - 2, 1);
  const Tensor indices = counting(count, first);
  for (int64_t& index : std::span(indices.data<int64_t>(), count)) {
    const int64_t phase = (index % period + period) % period;
    index = mode == "edge" ? std::clamp<int64_t>(index, 0, size - 1) : phase < size ? phase : period - phase;
  }
  return call.gather(x, indices, axis);
}

Tensor pad(Call& call) {
  Tensor y = call.in(0);
  const Dims pads = call.integers(1);
  const Dims axes = call.optional(3) ? checked_axes(call.integers(3), y.rank()) : Dims::counting(y.rank());
  expect(pads.size() == 2 * axes.size(), "There must be two pads for each axis.");
  const std::string_view mode = call.node().text("mode", "constant");
  Dims before = Dims::filled(y.rank(), 0);
  Dims after = before;
  Dims cut_before = before;
  Dims cut_after = before;
  for (int64_t i = 0; i < pads.size(); ++i) {
    const int64_t amount = std::clamp(pads[i], -2 * kMostElements, 2 * kMostElements);
    Dims& side = i < axes.size() ? (amount < 0 ? cut_before : before) : (amount < 0 ? cut_after : after);
    side[axes[i % axes.size()]] = std::abs(amount);
  }
  if (mode == "constant") {
    const Tensor& given = call.optional(2);
    const Tensor filler = given && given.elements() > 0 ? given : Tensor::filled(y.dtype(), {}, 0);
    expect(filler.elements() == 1 && filler.dtype() == y.dtype(), "The constant must be one number of the same dtype.");
    y = call.pad(y, before, after, filler);
  }
  for (const int64_t axis : axes) {
    y = call.slice(y, axis, cut_before[axis], y.size(axis) - cut_before[axis] - cut_after[axis]);
    if (mode == "constant" || before[axis] + after[axis] == 0) continue;
    y = call.concat(std::array{margin(call, y, axis, -before[axis], before[axis], mode), y,
                               margin(call, y, axis, y.size(axis), after[axis], mode)},
                    axis);
  }
  return y;
}

std::string refuse_pad(const NetworkNode& node) {
  const std::string_view mode = node.text("mode", "constant");
  return mode == "constant" || mode == "reflect" || mode == "edge" || mode == "wrap" ? ""
                                                                                     : "in mode " + printable(mode);
}

Tensor triangle(Call& call) {
  const Tensor& x = call.in(0);
  expect(x.rank() >= 2, "It needs a matrix.");
  const int64_t rows = x.size(x.rank() - 2);
  const int64_t shift = call.optional(1) ? std::clamp(call.integer(1), -kMostElements, kMostElements) : 0;
  const Tensor diagonal = counting(rows, shift).reshaped({rows, 1});
  const Tensor column = counting(x.shape().back());
  const Tensor kept = call.node().integer("upper", 1) != 0 ? call.compare(Opcode::kLessEqual, diagonal, column)
                                                           : call.compare(Opcode::kLessEqual, column, diagonal);
  return call.select(kept, x, Tensor::filled(x.dtype(), {}, 0));
}

constexpr Operator kOperators[] = {
    {"Concat", concat, "axis"},
    {"Expand", expand},
    {"Flatten", flatten, "axis"},
    {"Pad", pad, "mode", Operator::Kind::kLight, refuse_pad},
    {"Reshape", reshape, "allowzero"},
    {"Shape", shape, "end start"},
    {"Size", size},
    {"Slice", slice},
    {"Split", split, "axis num_outputs"},
    {"Squeeze", squeeze},
    {"Tile", tile},
    {"Transpose", transpose, "perm"},
    {"Trilu", triangle, "upper"},
    {"Unsqueeze", unsqueeze},
};

}  // namespace

std::span<const Operator> shapes() { return kOperators; }

}  // namespace headrace::onnx::operators
