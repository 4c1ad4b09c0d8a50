// Tensors in host memory, for feeding graphs and judging their results.
#pragma once

#include <cstddef>
#include <vector>

#include "core/layout.h"

namespace headrace::testing {

// Row-major. A double holds every float exactly, and every integer up to 2^53.
struct HostTensor {
  TensorType type;
  std::vector<double> values;
};

// The distance from 1 to the next number of that float type; 0 for the others.
double epsilon(DType dtype);
// As a C++ cast: floats round to nearest even, integers truncate, bool tests for nonzero.
double round_to(DType dtype, double value);
void encode(DType dtype, double value, std::byte* to);
double decode(DType dtype, const std::byte* from);

// These round the values to the type.
HostTensor make_tensor(TensorType type, std::vector<double> values);
HostTensor random_normal(const TensorType& type, uint64_t seed, double mean = 0, double deviation = 1);
// From `low` up to, but not including, `high`. Integers and bools are rounded down.
HostTensor random_uniform(const TensorType& type, uint64_t seed, double low, double high);

// The strides that show a row-major tensor of `shape` broadcast to any shape of `rank` axes.
Strides broadcast_strides(const Shape& shape, size_t rank);
// Where each element lies, in elements, in row-major order of `shape`.
std::vector<int64_t> element_offsets(const Shape& shape, const Strides& strides);

// |actual - expected| / |expected| over the finite elements. Infinite if the two differ in where they hold NaN or inf.
double relative_l2_error(const HostTensor& actual, const HostTensor& expected);

// The largest |actual - expected| / (|expected| + the root mean square of expected), over the finite elements.
double largest_element_error(const HostTensor& actual, const HostTensor& expected);
bool same_bits(const HostTensor& a, const HostTensor& b);

}  // namespace headrace::testing
