// What is done to a network once, when it is loaded, so that each run has less to do. None of it depends on sizes.
#pragma once

#include "onnx/network.h"

namespace headrace::onnx {

// Equal for two nodes exactly when they would compute the same from the same inputs.
std::string signature_of(const NetworkNode& node);

// Puts each node just before it is first needed, which keeps few values alive at a cut, and drops the nodes and
// constants that no output needs. Throws Error if nodes form a cycle.
void schedule(Network& network);
// The rest need a scheduled network.

// Computes what depends only on constants, and makes equal nodes and equal small constants one.
void fold(Network& network);
// Turns what exporters spell out into single nodes: linear layers, norms, GELU, attention and angles.
void fuse(Network& network);
// Makes the linear layers on one input a single one.
void merge_linears(Network& network);
// Stores each weight in the order in which its kernel reads it.
void lay_out_weights(Network& network);

}  // namespace headrace::onnx
