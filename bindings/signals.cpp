// Lets capture build the layers of speech models.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "graph/signal_layers.h"

namespace headrace {

void bind_signal_layers(nb::module_& module) {
  nb::borrow<nb::class_<Graph>>(module.attr("Graph"))
      .def("conv1d",
           [](Graph& self, Value x, Value weight, Value bias, int64_t stride, int64_t dilation, int64_t before,
              int64_t after, int64_t groups, bool transposed, bool allow_tf32) {
             return build::conv1d(self, x, weight, bias,
                                  {.stride = stride,
                                   .dilation = dilation,
                                   .pad_before = before,
                                   .pad_after = after,
                                   .groups = groups,
                                   .transposed = transposed,
                                   .allow_tf32 = allow_tf32});
           })
      .def("lstm",
           [](Graph& self, Value x, const std::vector<std::array<Value, 6>>& operands) {
             std::vector<build::LstmDirection> directions;
             for (const auto& it : operands) directions.push_back({it[0], it[1], it[2], it[3], it[4], it[5]});
             const auto [sequence, hidden, cell] = build::lstm(self, x, directions, {}, /*allow_tf32=*/false);
             return nb::make_tuple(sequence, hidden, cell);
           })
      .def("resize_linear",
           [](Graph& self, Value x, int64_t axis, int64_t size, float centre, float step) {
             return build::resize_linear(self, x, axis, {.size = size, .centre = centre, .multiplier = step});
           })
      .def("cumulative_sum",
           [](Graph& self, Value x, int64_t axis) { return build::cumulative_sum(self, x, axis, {.wide = true}); });
}

}  // namespace headrace
