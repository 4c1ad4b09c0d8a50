#include "support/operand.h"

#include "support/reference.h"

namespace headrace::testing {
namespace {

// `widen(extent, depth)` gives the stride that follows an axis covering `extent` elements; the innermost has depth 0.
template <class Widen>
Layout restrided(Layout layout, Widen widen) {
  const Axes order = memory_order(layout.shape, layout.strides);
  int64_t stride = 1;
  int depth = 0;
  for (size_t i = order.size(); i-- > 0;) {
    const int64_t axis = order[i];
    if (layout.strides[axis] == 0) continue;
    layout.strides[axis] = stride;
    stride = widen(stride * layout.shape[axis], depth++);
  }
  return layout;
}

int64_t with_aligned_gap(const Layout& layout, int64_t extent) {
  const int64_t lanes = kVectorBytes / size_bytes(layout.dtype);
  return round_up(extent, lanes) + 3 * lanes;
}

}  // namespace

Operand::Operand(HostTensor contents) : tensor(std::move(contents)), layout(Layout::row_major(tensor.type)) {}

HostTensor expected_result(const Op& op, const Operands& operands) {
  std::vector<const HostTensor*> tensors;
  for (const std::optional<Operand>& operand : operands) tensors.push_back(operand ? &operand->tensor : nullptr);
  return evaluate(op, tensors);
}

Operand as_weight(Operand operand) {
  operand.is_weight = true;
  return operand;
}

Operand in_order(HostTensor tensor, const Axes& order) {
  Operand operand(std::move(tensor));
  operand.layout.strides = dense_strides(operand.layout.shape, order);
  return operand;
}

Operand broadcast(const HostTensor& tensor, const Shape& shape) {
  const HostTensor* source = &tensor;
  Operand operand(evaluate(Broadcast{.shape = shape}, {&source, 1}));
  operand.layout.strides = broadcast_strides(tensor.type.shape, shape.size());
  return operand;
}

HostTensor with_element(HostTensor tensor, int64_t index, double value) {
  tensor.values.at(index) = round_to(tensor.type.dtype, value);
  return tensor;
}

Layout sliced(const Layout& layout) {
  return restrided(layout,
                   [&](int64_t extent, int depth) { return depth == 0 ? with_aligned_gap(layout, extent) : extent; });
}

Layout cropped(const Layout& layout) {
  return restrided(layout, [&](int64_t extent, int /*depth*/) { return with_aligned_gap(layout, extent); });
}

Layout with_odd_strides(const Layout& layout) {
  return restrided(layout, [](int64_t extent, int /*depth*/) { return (extent + 1) | 1; });
}

Layout unaligned(Layout layout) {
  layout.alignment_bytes = size_bytes(layout.dtype);
  return layout;
}

}  // namespace headrace::testing
