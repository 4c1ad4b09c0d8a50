// The reference's arithmetic. Each function fills `y`, which arrives as zeros of the result's type.
#pragma once

#include "support/reference.h"

namespace headrace::testing {

double activate(Activation activation, double x);
// Element `index` of an optional operand, or `otherwise`.
double element_or(HostOperands operands, size_t operand, int64_t index, double otherwise);

void compute(const Elementwise& op, HostOperands operands, HostTensor& y);

void compute(const Linear& op, HostOperands operands, HostTensor& y);
void compute(const GroupedLinear& op, HostOperands operands, HostTensor& y);
void compute(const MatMul& op, HostOperands operands, HostTensor& y);
void compute(const Conv2d& op, HostOperands operands, HostTensor& y);
void compute(const Attention& op, HostOperands operands, HostTensor& y);

void compute(const Pool2d& op, HostOperands operands, HostTensor& y);
void compute(const GroupMoments& op, HostOperands operands, HostTensor& y);
void compute(const GroupNorm& op, HostOperands operands, HostTensor& y);
void compute(const LayerNorm& op, HostOperands operands, HostTensor& y);
void compute(const Rotary& op, HostOperands operands, HostTensor& y);
void compute(const Softmax& op, HostOperands operands, HostTensor& y);
void compute(const Reduce& op, HostOperands operands, HostTensor& y);

void compute(const Conv1d& op, HostOperands operands, HostTensor& y);
void compute(const NormFactors& op, HostOperands operands, HostTensor& y);
void compute(const Lstm& op, HostOperands operands, HostTensor& y);
void compute(const ResizeLinear& op, HostOperands operands, HostTensor& y);
void compute(const CumulativeSum& op, HostOperands operands, HostTensor& y);
void compute(const Noise& op, HostOperands operands, HostTensor& y);

void softmax_in_place(std::span<double> row);

}  // namespace headrace::testing
