// Ops that pick or place elements by index. All but Gather, and a scatter to one run, are done on the host.
#include <cstring>

#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

// Where runs of `width` elements start in a contiguous tensor.
struct Places {
  Tensor offsets;
  int64_t width = 1;
  Dims shape;  // Of all the runs together.

  std::span<int64_t> list() const { return {offsets.data<int64_t>(), static_cast<size_t>(offsets.elements())}; }
};

// All at once, so that the device is waited for only once.
void read_inputs(Call& call) { call.read(std::array{call.in(0), call.in(1), call.optional(2)}); }

Tensor read_indices(Call& call) {
  if (!call.in(1).on_host()) read_inputs(call);
  const DType dtype = call.in(1).dtype();
  expect(dtype == DType::kInt64 || dtype == DType::kInt32, "Indices must be int64 or int32.");
  return host::packed(call.in(1), DType::kInt64);
}

// Each row of the indices names an entry on the axes after the batch's.
Places places_by_row(Call& call, int64_t batch_axes) {
  const Tensor indices = read_indices(call);
  const Dims& shape = call.in(0).shape();
  expect(batch_axes >= 0 && batch_axes < std::min(indices.rank(), shape.size()) &&
             indices.shape().part(0, batch_axes) == shape.part(0, batch_axes) &&
             indices.shape().back() <= shape.size() - batch_axes,
         "The indices do not fit the data's axes.");
  const int64_t depth = indices.shape().back();
  const Dims rows = indices.shape().without(indices.rank() - 1);
  const Dims entry = shape.from(batch_axes + depth);
  const Places places{Tensor::allocate(DType::kInt64, rows), entry.elements(), rows + entry};
  const int64_t rows_per_batch = rows.from(batch_axes).elements();
  const int64_t* index = indices.data<int64_t>();
  int64_t row = 0;
  for (int64_t& offset : places.list()) {
    offset = batch_axes == 0 ? 0 : row++ / rows_per_batch;
    for (int64_t axis = batch_axes; axis < batch_axes + depth; ++axis) {
      offset = offset * shape[axis] + checked_index(*index++, shape[axis]);
    }
    offset *= places.width;
  }
  return places;
}

// Moves on to the next position in row-major order.
void advance(Dims& position, const Dims& shape) {
  for (int64_t axis = shape.size(); axis-- > 0 && ++position[axis] == shape[axis];) position[axis] = 0;
}

// Each index replaces one coordinate of its own position.
Places places_by_element(Call& call) {
  const Tensor indices = read_indices(call);
  const Dims& shape = call.in(0).shape();
  const int64_t chosen = checked_axis(call.node().integer("axis", 0), shape.size());
  expect(indices.rank() == shape.size(), "The indices must have as many axes as the data.");
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    expect(axis == chosen || indices.size(axis) <= shape[axis], "The indices are larger than the data.");
  }
  const Places places{Tensor::allocate(DType::kInt64, indices.shape()), 1, indices.shape()};
  Dims position = Dims::filled(shape.size(), 0);
  const int64_t* index = indices.data<int64_t>();
  for (int64_t& offset : places.list()) {
    offset = 0;
    for (int64_t axis = 0; axis < shape.size(); ++axis) {
      offset = offset * shape[axis] + (axis == chosen ? checked_index(*index++, shape[axis]) : position[axis]);
    }
    advance(position, indices.shape());
  }
  return places;
}

Tensor pick(Call& call, const Places& places) {
  read_inputs(call);
  const Tensor x = host::contiguous(call.in(0));
  Tensor y = Tensor::allocate(x.dtype(), places.shape, x->from_data || call.in(1)->from_data);
  const int64_t bytes = size_bytes(x.dtype());
  const std::byte* from = x.data();
  std::byte* to = y.data();
  for (const int64_t offset : places.list()) {
    std::memcpy(to, from + offset * bytes, places.width * bytes);
    to += places.width * bytes;
  }
  return y;
}

std::optional<Opcode> combiner(const NetworkNode& node) {
  const std::string_view reduction = node.text("reduction", "none");
  if (reduction == "add") return Opcode::kAdd;
  if (reduction == "mul") return Opcode::kMul;
  if (reduction == "max") return Opcode::kMax;
  if (reduction == "min") return Opcode::kMin;
  return {};
}

bool is_one_run(const Places& places) {
  const std::span<int64_t> offsets = places.list();
  const auto leaves_gap = [&](int64_t offset, int64_t next) { return next != offset + places.width; };
  return !offsets.empty() && std::adjacent_find(offsets.begin(), offsets.end(), leaves_gap) == offsets.end();
}

// Updates that follow one another are a concatenation, which the device can do.
Tensor splice(Call& call, int64_t first) {
  const Tensor x = call.reshape(call.in(0), {call.in(0).elements()});
  const Tensor updates = call.reshape(call.in(2), {call.in(2).elements()});
  const int64_t end = first + updates.elements();
  const std::array parts{call.slice(x, 0, 0, first), updates, call.slice(x, 0, end, x.elements() - end)};
  return call.reshape(call.concat(parts, 0), call.in(0).shape());
}

Tensor place(Call& call, const Places& places) {
  const Tensor& x = call.in(0);
  expect(call.in(2).dtype() == x.dtype() && call.in(2).shape() == places.shape,
         "The updates do not fit the data and the indices.");
  const std::optional<Opcode> opcode = combiner(call.node());
  if (!opcode && x.elements() > call.host_elements && is_one_run(places)) return splice(call, places.list()[0]);
  read_inputs(call);
  const Tensor updates = host::contiguous(call.in(2));
  Tensor y = Tensor::allocate(x.dtype(), x.shape(), x->from_data || call.in(1)->from_data || updates->from_data);
  host::copy(x, y);
  const int64_t bytes = size_bytes(x.dtype());
  int64_t next = 0;
  for (const int64_t offset : places.list()) {
    if (opcode) {
      const std::array pair{y.view({places.width}, {1}, offset), updates.view({places.width}, {1}, next)};
      host::copy(host::apply(*opcode, pair, {places.width}, x.dtype()), pair[0]);
    } else {
      std::memcpy(y.data() + offset * bytes, updates.data() + next * bytes, places.width * bytes);
    }
    next += places.width;
  }
  return y;
}

std::string refuse_scatter(const NetworkNode& node) {
  const std::string_view reduction = node.text("reduction", "none");
  return reduction == "none" || combiner(node) ? "" : "with reduction " + printable(reduction);
}

Tensor gather(Call& call) {
  return call.gather(call.in(0), call.in(1), checked_axis(call.node().integer("axis", 0), call.in(0).rank()));
}

Tensor gather_rows(Call& call) { return pick(call, places_by_row(call, call.node().integer("batch_dims", 0))); }
Tensor gather_elements(Call& call) { return pick(call, places_by_element(call)); }
Tensor scatter_rows(Call& call) { return place(call, places_by_row(call, 0)); }
Tensor scatter_elements(Call& call) { return place(call, places_by_element(call)); }

Tensor non_zero(Call& call) {
  const Tensor x = host::packed(call.fetch(call.in(0)), DType::kBool);
  const std::span truths(x.data<const bool>(), x.elements());
  const int64_t count = std::ranges::count(truths, true);
  Tensor y = Tensor::allocate(DType::kInt64, {x.rank(), count}, x->from_data);
  Dims position = Dims::filled(x.rank(), 0);
  int64_t* column = y.data<int64_t>();
  for (const bool truth : truths) {
    for (int64_t axis = 0; truth && axis < x.rank(); ++axis) column[axis * count] = position[axis];
    column += truth ? 1 : 0;
    advance(position, x.shape());
  }
  return y;
}

constexpr Operator kOperators[] = {
    {"Gather", gather, "axis"},
    {"GatherElements", gather_elements, "axis"},
    {"GatherND", gather_rows, "batch_dims"},
    {"NonZero", non_zero},
    {"ScatterElements", scatter_elements, "axis reduction", Operator::Kind::kLight, refuse_scatter},
    {"ScatterND", scatter_rows, "reduction", Operator::Kind::kLight, refuse_scatter},
};

}  // namespace

std::span<const Operator> indexing() { return kOperators; }

}  // namespace headrace::onnx::operators
