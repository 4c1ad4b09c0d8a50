// The rewrites that passes.cpp lists. Each is described where it is defined.
#pragma once

#include "passes/passes.h"

namespace headrace::rules {

void expand_training_ops(Rewriter& rewriter, const Capabilities& capabilities);
void merge_twins(Rewriter& rewriter, const Capabilities& capabilities);
Value rejoin_slices(Rewriter& rewriter, Value value);

Value fold_pad_into_conv(Rewriter& rewriter, Value value);
Value lower_pad(Rewriter& rewriter, Value value);
Value fold_upsample_into_conv(Rewriter& rewriter, Value value);
Value pointwise_conv_to_linear(Rewriter& rewriter, Value value);

Value drop_widening(Rewriter& rewriter, Value value);
Value fuse_affine(Rewriter& rewriter, Value value);

Value drop_round_trip(Rewriter& rewriter, Value value);
Value narrow_norm(Rewriter& rewriter, Value value);
void narrow_layer_norms(Rewriter& rewriter, const Capabilities& capabilities);
void pack_conv_weights(Rewriter& rewriter, const Capabilities& capabilities);
void group_casts(Rewriter& rewriter, const Capabilities& capabilities);
void drop_turned_weights(Rewriter& rewriter, const Capabilities& capabilities);

void find_rotations(Rewriter& rewriter, const Capabilities& capabilities);
Value fuse_norm_into_rotation(Rewriter& rewriter, Value value);

Value fuse_prologue(Rewriter& rewriter, Value value);
void merge_low_rank(Rewriter& rewriter, const Capabilities& capabilities);

Value fuse_gate(Rewriter& rewriter, Value value);
Value fuse_activation(Rewriter& rewriter, Value value);
Value fuse_group_norm_activation(Rewriter& rewriter, Value value);
Value fuse_shift(Rewriter& rewriter, Value value);
Value fuse_residual(Rewriter& rewriter, Value value);
Value fuse_scale(Rewriter& rewriter, Value value);
void fuse_scaled_residuals(Rewriter& rewriter, const Capabilities& capabilities);

void group_linears(Rewriter& rewriter, const Capabilities& capabilities);

Value fuse_elementwise(Rewriter& rewriter, Value value);
Value inline_constants(Rewriter& rewriter, Value value);

}  // namespace headrace::rules
