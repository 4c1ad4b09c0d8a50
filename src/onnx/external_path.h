// Finds the files of weights beside a model.
#pragma once

#include <filesystem>
#include <string_view>

namespace headrace::onnx {

// Where the external data that a model names lies. Throws Error if that is outside the model's folder.
std::filesystem::path external_path(const std::filesystem::path& model, std::string_view location);

}  // namespace headrace::onnx
