// Reads an ONNX file.
#pragma once

#include <filesystem>

#include "onnx/network.h"

namespace headrace::onnx {

// Later opsets than 21 only add dtypes to the ops that we have, as far as this one.
constexpr int64_t kOldestOpset = 13;
constexpr int64_t kNewestOpset = 25;

// Each slot that a node or an output reads is filled exactly once, but the nodes may be in any order. Throws Error if
// the file is damaged, and lists everything in it that is not supported.
Network read_network(const std::filesystem::path& path);

}  // namespace headrace::onnx
