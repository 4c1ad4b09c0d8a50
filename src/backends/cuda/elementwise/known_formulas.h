// The few elementwise programs that take much of a step's time, and so have kernels of their own.
#pragma once

#include <memory>
#include <optional>

#include "runtime/backend.h"

namespace headrace::cuda {

// With round() as the result's dtype rounds.
enum class Formula : uint8_t {
  kCast,            // a, from float32
  kSum,             // a + b
  kSumOfThree,      // round(a + b) + c
  kScaled,          // a * b, where b is one float32 number
  kGatedGelu,       // a * round(gelu(b))
  kGatedGeluSlope,  // round(a * b) * gelu'(c)
};

constexpr size_t kMostFormulaOperands = 3;

struct FormulaMatch {
  Formula formula = Formula::kCast;
  std::array<int, kMostFormulaOperands> operands{-1, -1, -1};  // The op's, that stand for a, b and c.
};

// Looks at what a program computes, whatever the order of its instructions and operands.
std::optional<FormulaMatch> match_formula(const Elementwise& op, size_t operand_count);

// Null unless the program is a Formula with a 16-bit result, on matrices of aligned vectors. `layouts` are the result's
// and then the operands', coalesced.
std::unique_ptr<Kernel> try_known_formula(const Elementwise& op, std::span<const Layout> layouts);

}  // namespace headrace::cuda
