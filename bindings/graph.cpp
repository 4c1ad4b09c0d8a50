// Lets capture build a Graph.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "graph/build.h"
#include "graph/conv3d.h"
#include "graph/layers.h"
#include "passes/fp8.h"
#include "passes/widen.h"

namespace headrace {
namespace {

using Size3d = std::array<int64_t, 3>;

nb::tuple to_tuple(const std::vector<int64_t>& values) { return nb::tuple(nb::cast(values)); }

void bind_enums(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("FLOAT32", DType::kFloat32)
      .value("FLOAT16", DType::kFloat16)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT64", DType::kFloat64)
      .value("INT64", DType::kInt64)
      .value("INT32", DType::kInt32)
      .value("BOOL", DType::kBool)
      .value("UINT8", DType::kUInt8)
      .value("INT8", DType::kInt8)
      .value("FLOAT8_E4M3", DType::kFloat8E4M3)
      .value("FLOAT8_E5M2", DType::kFloat8E5M2);
  nb::enum_<Reduce::Kind>(module, "Reduction")
      .value("SUM", Reduce::Kind::kSum)
      .value("MEAN", Reduce::Kind::kMean)
      .value("MAX", Reduce::Kind::kMax)
      .value("MIN", Reduce::Kind::kMin)
      .value("ARGMAX", Reduce::Kind::kArgMax);
  nb::enum_<Opcode> opcodes(module, "Opcode");
  using enum Opcode;
  // clang-format off
  for (const auto& [name, opcode] : std::initializer_list<std::pair<const char*, Opcode>>{
           {"NEG", kNeg}, {"ABS", kAbs}, {"RELU", kRelu}, {"NOT", kNot}, {"ADD", kAdd}, {"SUB", kSub}, {"MUL", kMul},
           {"MIN", kMin}, {"MAX", kMax}, {"EQUAL", kEqual}, {"NOT_EQUAL", kNotEqual}, {"LESS", kLess},
           {"LESS_EQUAL", kLessEqual}, {"AND", kAnd}, {"OR", kOr}, {"SELECT", kSelect}, {"DIV", kDiv}, {"POW", kPow},
           {"EXP", kExp}, {"LOG", kLog}, {"SQRT", kSqrt}, {"RSQRT", kRsqrt}, {"SIN", kSin}, {"COS", kCos},
           {"TANH", kTanh}, {"ERF", kErf}, {"SIGMOID", kSigmoid}, {"SILU", kSilu}, {"GELU", kGelu},
           {"GELU_TANH", kGeluTanh}, {"FLOOR", kFloor}, {"CEIL", kCeil},
           {"ROUND", kRound}, {"ATAN", kAtan}, {"ATAN2", kAtan2}, {"LEAKY_RELU", kLeakyRelu}, {"SOFTPLUS", kSoftplus},
           {"BIT_AND", kBitAnd}, {"BIT_OR", kBitOr}, {"BIT_XOR", kBitXor}, {"SHIFT_LEFT", kShiftLeft},
           {"SHIFT_RIGHT", kShiftRight}}) {
    opcodes.value(name, opcode);
  }
  // clang-format on
}

void bind_layers(nb::class_<Graph>& graph) {
  graph.def("linear", build::linear)
      .def("matmul", build::matmul)
      .def("softmax", build::softmax)
      .def("reduce", build::reduce)
      .def("gather", build::gather)
      .def("conv2d",
           [](Graph& self, Value x, Value weight, Value bias, Size2d stride, Size2d dilation, Size2d before,
              Size2d after, int64_t groups, bool allow_tf32) {
             return build::conv2d(self, x, weight, bias,
                                  {.stride = stride,
                                   .dilation = dilation,
                                   .pad_before = before,
                                   .pad_after = after,
                                   .groups = groups,
                                   .allow_tf32 = allow_tf32});
           })
      .def("conv3d",
           [](Graph& self, Value x, Value weight, Value bias, Size3d stride, Size3d dilation, Size3d before,
              Size3d after, int64_t groups, bool allow_tf32) {
             return build::conv3d(self, x, weight, bias, {stride[0], dilation[0], before[0], after[0]},
                                  {.stride = {stride[1], stride[2]},
                                   .dilation = {dilation[1], dilation[2]},
                                   .pad_before = {before[1], before[2]},
                                   .pad_after = {after[1], after[2]},
                                   .groups = groups,
                                   .allow_tf32 = allow_tf32});
           })
      .def("resize_nearest",
           [](Graph& self, Value x, Size2d size, std::array<float, 2> step) {
             return build::image_op(self, x, ResizeNearest{.size = size, .step = step});
           })
      .def("pool2d",
           [](Graph& self, Value x, bool mean, Size2d window, Size2d stride, Size2d pad) {
             const auto kind = mean ? Pool2d::Kind::kMean : Pool2d::Kind::kMax;
             return build::image_op(self, x, Pool2d{.kind = kind, .window = window, .stride = stride, .pad = pad});
           })
      .def("group_norm",
           [](Graph& self, Value x, Value weight, Value bias, int64_t groups, float epsilon) {
             return build::group_norm(self, x, weight, bias, {.groups = groups, .epsilon = epsilon});
           })
      .def("layer_norm",
           [](Graph& self, Value x, Value weight, Value bias, int64_t axis_count, float epsilon, bool centered) {
             return build::layer_norm(self, x, weight, bias, axis_count, {.epsilon = epsilon, .centered = centered});
           })
      .def("unit_length",
           [](Graph& self, Value x, float epsilon) {
             return build::layer_norm(self, x, kNoValue, kNoValue, 1,
                                      {.epsilon = epsilon, .centered = false, .unit_length = true});
           })
      .def("attention_gradient",
           [](Graph& self, std::vector<Value> operands, float scale, bool causal) {
             return self.add(AttentionGradient{.scale = scale, .causal = causal}, std::move(operands));
           })
      .def("attention", [](Graph& self, Value query, Value key, Value value, Value mask, float scale, bool causal) {
        return build::attention(self, query, key, value, mask, {.scale = scale, .causal = causal});
      });
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_enums(module);
  module.attr("NO_VALUE") = kNoValue;
  module.def("reshape_strides", [](const Shape& shape, const Strides& strides, const Shape& new_shape) {
    const std::optional<Strides> result = reshape_strides(shape, strides, new_shape);
    return result ? nb::object(to_tuple(*result)) : nb::none();
  });
  module.def("memory_order",
             [](const Shape& shape, const Strides& strides) { return to_tuple(memory_order(shape, strides)); });
  module.def("dense_strides",
             [](const Shape& shape, const Axes& order) { return to_tuple(dense_strides(shape, order)); });

  nb::class_<Graph> graph(module, "Graph");
  graph.def(nb::init<>())
      .def("__str__", [](const Graph& self) { return to_string(self); })
      .def("key",
           [](const Graph& self) {
             const std::string key = self.key();
             return nb::bytes(key.data(), key.size());
           })
      .def("allowing_fp8", allow_fp8)
      .def("widened", widen_float16)
      .def("shape", [](const Graph& self, Value value) { return to_tuple(self.shape(value)); })
      .def("dtype", &Graph::dtype)
      .def("input",
           [](Graph& self, DType dtype, Shape shape, Strides strides, uint64_t address, bool stable) {
             const bool is_short = is_shorter_than_a_vector(element_count(shape) * size_bytes(dtype));
             const int64_t alignment = is_short ? size_bytes(dtype) : alignment_of(address);
             return self.add_input({dtype, std::move(shape), std::move(strides), alignment}, stable);
           })
      .def("number", &Graph::add_number)
      .def("with_outputs",
           [](const Graph& self, const std::vector<std::pair<Value, Strides>>& outputs) {
             Graph finished = self;
             for (const auto& [value, strides] : outputs) finished.add_output(value, strides);
             return finished;
           })
      .def("iota", [](Graph& self, int64_t length) { return self.add(Iota{.length = length}); })
      .def("constant",
           [](Graph& self, float number, DType dtype, const Shape& shape) {
             return build::constant(self, number, {dtype, shape});
           })
      .def("pad", [](Graph& self, Value x, const Shape& before,
                     const Shape& after) { return self.add(Pad{.before = before, .after = after}, {x}); })
      .def("copy", [](Graph& self, Value x) { return self.add(Copy{}, {x}); })
      .def("detach", [](Graph& self, Value x) { return self.add(Detach{}, {x}); })
      .def("reshape", build::reshape)
      .def("permute", build::permute)
      .def("slice", build::slice)
      .def("broadcast", build::broadcast)
      .def("concat", build::concat)
      .def("replace_slice", build::replace_slice)
      .def("cast", build::cast)
      .def("apply", build::apply);
  bind_layers(graph);
}

}  // namespace headrace
