// The kernel benchmark's cases. Each *_cases.cpp file adds those of one family of ops:
//   const bool kRegistered = register_cases(attention_cases);
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/op.h"

namespace headrace::bench {

// One op at one size. The result is row-major.
struct Case {
  std::string name;  // "family/workload/sizes", which is what a filter is matched against.
  Op op;
  std::vector<std::optional<Layout>> operands;  // Empty where an optional operand is left out.
  double flops = 0;                             // Of the plain algorithm, whatever the kernel does.
};

// `dtype` is the compute float type that the user asked for.
using CaseFamily = std::vector<Case> (*)(DType dtype);

bool register_cases(CaseFamily family);
// Family by family.
std::vector<Case> all_cases(DType dtype);

inline Layout dense(DType dtype, const Shape& shape) { return Layout::row_major({dtype, shape}); }

}  // namespace headrace::bench
