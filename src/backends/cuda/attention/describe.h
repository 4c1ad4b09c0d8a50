// From a kernel's layouts to an AttentionProblem, for Attention and for its gradient, whose operands start alike.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/problem.h"

namespace headrace::cuda {

HeadTensor head_tensor(const Layout& layout);

// Everything but the addresses.
AttentionProblem describe_attention(const Attention& op, const KernelSpec& spec, const Layout& result);

// Sets the addresses of the query, the key, the value and the mask.
void bind_operands(AttentionProblem& problem, const Launch& launch);

// Vector rows, a positive scale, and neither a mask nor causality: what the fastest kernels take.
bool is_plain_in_any_type(const AttentionProblem& problem, const KernelSpec& spec);
// That, in 16 bits.
bool is_plain(const AttentionProblem& problem, const KernelSpec& spec);

// Those of a list in order of head size that pad this head least.
template <class Variant>
std::span<const Variant> least_padded(std::span<const Variant> variants, int head_size) {
  const auto first = std::ranges::lower_bound(variants, head_size, {}, &Variant::head_size);
  return {first, std::ranges::upper_bound(variants, first->head_size, {}, &Variant::head_size)};
}

}  // namespace headrace::cuda
