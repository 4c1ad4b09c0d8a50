#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "gradients/expand.h"
#include "passes/rewriter.h"
#include "support/reference_ops.h"

namespace headrace::testing {
namespace {

// y = the view of x that starts at `first` and has these strides.
void read_view(const HostTensor& x, int64_t first, const Strides& strides, HostTensor& y) {
  const std::vector<int64_t> offsets = element_offsets(y.type.shape, strides);
  for (size_t i = 0; i < offsets.size(); ++i) y.values[i] = x.values[first + offsets[i]];
}

// Writes x into y, with its first element at `corner`.
void write_window(const HostTensor& x, const Shape& corner, HostTensor& y) {
  const Strides strides = row_major_strides(y.type.shape);
  const int64_t first = std::inner_product(corner.begin(), corner.end(), strides.begin(), int64_t{0});
  const std::vector<int64_t> offsets = element_offsets(x.type.shape, strides);
  for (size_t i = 0; i < offsets.size(); ++i) y.values[first + offsets[i]] = x.values[i];
}

template <class T>
requires std::is_same_v<T, Input> || std::is_same_v<T, Number>
void compute(const T& /*op*/, HostOperands /*operands*/, HostTensor& /*y*/) {
  throw InternalError("An input or a number has a value only in a graph.");
}

template <class T>
requires std::is_same_v<T, Reshape> || std::is_same_v<T, Copy>
void compute(const T& /*op*/, HostOperands operands, HostTensor& y) { y.values = operands[0]->values; }

void compute(const Permute& op, HostOperands operands, HostTensor& y) {
  read_view(*operands[0], 0, permuted(row_major_strides(operands[0]->type.shape), op.order), y);
}

void compute(const Slice& op, HostOperands operands, HostTensor& y) {
  Strides strides = row_major_strides(operands[0]->type.shape);
  const int64_t first = op.start * strides[op.axis];
  strides[op.axis] *= op.step;
  read_view(*operands[0], first, strides, y);
}

void compute(const Broadcast& /*op*/, HostOperands operands, HostTensor& y) {
  read_view(*operands[0], 0, broadcast_strides(operands[0]->type.shape, y.type.rank()), y);
}

void compute(const Concat& op, HostOperands operands, HostTensor& y) {
  Shape corner(y.type.rank(), 0);
  for (const HostTensor* part : operands) {
    write_window(*part, corner, y);
    corner[op.axis] += part->type.shape[op.axis];
  }
}

void compute(const Pad& op, HostOperands operands, HostTensor& y) { write_window(*operands[0], op.before, y); }

void compute(const Iota& /*op*/, HostOperands /*operands*/, HostTensor& y) {
  std::iota(y.values.begin(), y.values.end(), 0.0);
}

void compute(const Gather& /*op*/, HostOperands operands, HostTensor& y) {
  const HostTensor& table = *operands[Gather::kTable];
  const int64_t width = table.type.shape[1];
  auto to = y.values.begin();
  for (const double index : operands[Gather::kIndices]->values) {
    const auto entry = static_cast<int64_t>(index);
    if (entry < 0 || entry >= table.type.shape[0]) throw IndexError("An index lies outside its table.");
    to = std::copy_n(table.values.begin() + entry * width, width, to);
  }
}

void compute(const ResizeNearest& op, HostOperands operands, HostTensor& y) {
  const Shape& shape = operands[0]->type.shape;
  const auto source = [&](size_t axis, int64_t index) {
    return std::min(static_cast<int64_t>(static_cast<float>(index) * op.step[axis]), shape[1 + axis] - 1);
  };
  auto to = y.values.begin();
  for (int64_t line = 0; line < shape[0] * op.size[0]; ++line) {
    const int64_t source_line = line / op.size[0] * shape[1] + source(0, line % op.size[0]);
    for (int64_t column = 0; column < op.size[1]; ++column) {
      const int64_t pixel = source_line * shape[2] + source(1, column);
      to = std::copy_n(operands[0]->values.begin() + pixel * shape[3], shape[3], to);
    }
  }
}

// An op of training means what its expansion computes. gradient_test.cpp holds those against difference quotients.
HostTensor evaluate_expansion(const Op& op, HostOperands operands) {
  Graph graph;
  std::vector<Value> values;
  std::vector<HostTensor> inputs;
  for (const HostTensor* operand : operands) {
    values.push_back(operand == nullptr ? kNoValue : graph.add_input(Layout::row_major(operand->type)));
    if (operand != nullptr) inputs.push_back(*operand);
  }
  graph.add_output(gradients::expand(graph, graph.add(op, values)));
  // Without the node of the op itself, which nothing reads.
  return evaluate(Rewriter(std::move(graph)).finish(), inputs)[0];
}

}  // namespace

double element_or(HostOperands operands, size_t operand, int64_t index, double otherwise) {
  return operand < operands.size() && operands[operand] != nullptr ? operands[operand]->values[index] : otherwise;
}

HostTensor evaluate(const Op& op, HostOperands operands) {
  std::vector<const TensorType*> types;
  for (const HostTensor* operand : operands) types.push_back(operand != nullptr ? &operand->type : nullptr);
  HostTensor y{infer_type(op, types)};
  y.values.resize(y.type.elements());
  std::visit(
      [&](const auto& concrete) {
        if constexpr (requires { compute(concrete, operands, y); }) {
          compute(concrete, operands, y);
        } else {
          y = evaluate_expansion(op, operands);
        }
      },
      op);
  return y;
}

std::vector<HostTensor> evaluate(const Graph& graph, const std::vector<HostTensor>& inputs,
                                 std::span<const Scalar> numbers) {
  std::vector<HostTensor> values(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (const auto* input = node.as<Input>()) {
      values[value] = inputs[input->index];
    } else if (const auto* number = node.as<Number>()) {
      const double given = std::visit([](auto scalar) { return static_cast<double>(scalar); }, numbers[number->index]);
      values[value] = make_tensor(node.type, {given});
    } else {
      std::vector<const HostTensor*> operands;
      for (const Value operand : node.operands) operands.push_back(operand == kNoValue ? nullptr : &values[operand]);
      values[value] = evaluate(node.op, operands);
    }
  }
  std::vector<HostTensor> outputs;
  for (const Output& output : graph.outputs()) outputs.push_back(values[output.value]);
  return outputs;
}

}  // namespace headrace::testing
