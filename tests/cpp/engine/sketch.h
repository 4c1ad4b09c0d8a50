// Short ways to write the graphs of the engine's tests, in PyTorch's conventions.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "graph/build.h"
#include "graph/layers.h"
#include "graph/signal_layers.h"
#include "passes/passes.h"
#include "support/run.h"

namespace headrace::testing {

struct Sketch : GraphCase {
  Value input(const Shape& shape) { return add_input(random_normal({DType::kFloat32, shape}, inputs.size(), 0, 0.5)); }
  Value weight(const Shape& shape) {
    return add_input(as_weight(random_normal({DType::kFloat32, shape}, inputs.size(), 0, 0.2)));
  }

  Value apply(Opcode opcode, const std::vector<Value>& operands) {
    return build::apply(graph, opcode, operands, graph.dtype(operands.back()));
  }
  Value add(Value a, Value b) { return apply(Opcode::kAdd, {a, b}); }
  Value linear(Value x, int64_t width) {
    const Value matrix = weight({width, graph.shape(x).back()});
    return build::linear(graph, x, matrix, weight({width}), false);
  }
  Value conv(Value x, int64_t channels, int64_t taps = 3) {
    const Size2d pad{taps / 2, taps / 2};
    return conv(x, channels, taps, {.pad_before = pad, .pad_after = pad});
  }
  Value conv(Value x, int64_t channels, int64_t taps, const Conv2d& op) {
    const Value filter = weight({channels, graph.shape(x)[1], taps, taps});
    return build::conv2d(graph, x, filter, weight({channels}), op);
  }
  Value conv1d(Value x, int64_t channels, int64_t taps, const Conv1d& op) {
    const int64_t in = graph.shape(x)[1];
    const Value filter = weight(op.transposed ? Shape{in, channels, taps} : Shape{channels, in, taps});
    return build::conv1d(graph, x, filter, weight({channels}), op);
  }
  Value norm(Value x) { return build::group_norm(graph, x, kNoValue, kNoValue, {.groups = 2}); }
  // Ends the graph with an image that stays channels-last, so that its output needs no copy.
  void output_image(Value x) { graph.add_output(build::move_axis(graph, x, 1, 3)); }
};

}  // namespace headrace::testing
