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

// Where each element lies, in elements, in row-major order of `shape`.
std::vector<int64_t> element_offsets(const Shape& shape, const Strides& strides);

// |actual - expected| / |expected| over the finite elements. Infinite if the two differ in where they hold NaN or inf.
double relative_l2_error(const HostTensor& actual, const HostTensor& expected);

}  // namespace headrace::testing
