// Layers in the conventions that PyTorch and ONNX share (channels first, any number of leading axes), built from the
// engine's fixed-rank, channels-last ops and the views between the two. Optional operands may be kNoValue.
#pragma once

#include "graph/graph.h"

namespace headrace::build {

// x [..., in], weight [out, in] -> [..., out]
Value linear(Graph& graph, Value x, Value weight, Value bias, bool allow_tf32);
// a [..., m, k], b [..., k, n], whose leading axes broadcast -> [..., m, n]
Value matmul(Graph& graph, Value a, Value b, bool allow_tf32);
// x [batch, channels, height, width] for these two.
Value conv2d(Graph& graph, Value x, Value weight, Value bias, const Conv2d& conv);
Value image_op(Graph& graph, Value x, const Op& resize_or_pool);
// x [batch, channels, ...]
Value group_norm(Graph& graph, Value x, Value weight, Value bias, const GroupNorm& norm);
// Over the last `axis_count` axes.
Value layer_norm(Graph& graph, Value x, Value weight, Value bias, int64_t axis_count, const LayerNorm& norm);
Value softmax(Graph& graph, Value x, int64_t axis);
// The reduced axes are dropped.
Value reduce(Graph& graph, Value x, const Axes& axes, Reduce::Kind kind);
// query, key and value [batch, heads, tokens, size]; the mask broadcasts to [batch, heads, queries, keys].
// Heads may be wider than Attention::kMaxHeadSize if nothing is masked.
Value attention(Graph& graph, Value query, Value key, Value value, Value mask, const Attention& attention);
// table [entries, ...], indices of any shape -> [indices' axes..., table's other axes...]
Value gather(Graph& graph, Value table, Value indices);
// The same on any axis of x, which is replaced by the axes of the indices.
Value gather_axis(Graph& graph, Value x, Value indices, int64_t axis);

}  // namespace headrace::build
