// An op's operand in a test: its values, and how they lie on the device.
#pragma once

#include <optional>

#include "ops/op.h"
#include "support/host_tensor.h"

namespace headrace::testing {

struct Operand {
  Operand(HostTensor contents);  // NOLINT(google-explicit-constructor): a plain tensor is a row-major operand.

  HostTensor tensor;
  Layout layout;
  // Weights are never slices of larger tensors in practice, and the fast kernels may count on that.
  bool is_weight = false;
};

// Empty where an optional operand is left out.
using Operands = std::vector<std::optional<Operand>>;

// By the float64 reference.
HostTensor expected_result(const Op& op, const Operands& operands);

Operand as_weight(Operand operand);
// The same values, with the axes in this order in memory, outermost first.
Operand in_order(HostTensor tensor, const Axes& order);
// With strides of 0 on the new axes.
Operand broadcast(const HostTensor& tensor, const Shape& shape);
// With the element at `index`, counted in row-major order, replaced.
HostTensor with_element(HostTensor tensor, int64_t index, double value);

// These keep the order of the axes and their broadcasts.
// A slice of the innermost axis of a larger tensor, as one part of a concatenation is.
Layout sliced(const Layout& layout);
// A slice on every axis.
Layout cropped(const Layout& layout);
// With its rows an odd number of elements apart.
Layout with_odd_strides(const Layout& layout);
// Starting one element after an aligned address.
Layout unaligned(Layout layout);

}  // namespace headrace::testing
