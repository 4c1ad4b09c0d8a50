// The set of all ops, and their rules called through it. ops/op_base.h says what an op is made of.
#pragma once

#include <string>
#include <variant>

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/gradients.h"
#include "ops/images.h"
#include "ops/movement.h"
#include "ops/norms.h"
#include "ops/products.h"
#include "ops/reductions.h"
#include "ops/rotary.h"
#include "ops/signals.h"
#include "ops/sources.h"
#include "ops/views.h"

namespace headrace {

// Back ends implement those from Iota to Noise, and may implement Rotary and those after Detach.
using Op = std::variant<Input, Number, Reshape, Permute, Slice, Broadcast, Concat, Pad, Iota, Copy, Gather, Elementwise,
                        Linear, GroupedLinear, MatMul, Conv2d, ResizeNearest, Pool2d, GroupMoments, GroupNorm,
                        LayerNorm, Softmax, Reduce, Attention, Conv1d, NormFactors, Lstm, ResizeLinear, CumulativeSum,
                        Noise, Rotary, Detach, PackWeight, GroupedCast, WeightGradient, ColumnSums, GroupNormSums,
                        GroupNormGradient, LayerNormSums, LayerNormGradient, AttentionGradient>;

std::string_view name_of(const Op& op);
TensorType infer_type(const Op& op, OperandTypes operands);
bool needs_rows(const Op& op, size_t operand);
bool writes_rows(const Op& op);
bool may_overwrite(const Op& op, size_t operand);
bool is_view(const Op& op);
// Input or Number: its memory is filled before the plan starts.
bool is_given(const Op& op);
// One of ops/gradients.h.
bool is_training_op(const Op& op);

// The name and attributes, for people.
std::string to_string(const Op& op);
// Appends bytes that are equal exactly when the ops are.
void append_key(const Op& op, std::string& key);

}  // namespace headrace
