#include "onnx/external_path.h"

#include <fmt/core.h>

#include "onnx/network.h"

namespace headrace::onnx {

namespace fs = std::filesystem;

fs::path external_path(const fs::path& model, std::string_view location) {
  const auto refuse = [&] {
    return Error(
        fmt::format("Its external data, \"{}\", lies outside the model's folder. Put the data beside the model.",
                    printable(location)));
  };
  const fs::path relative(location);
  if (location.empty() || location.find('\0') != std::string_view::npos || relative.is_absolute() ||
      *relative.lexically_normal().begin() == "..") {
    throw refuse();
  }
  const fs::path folder = fs::absolute(model).parent_path();
  std::error_code failure;
  fs::path resolved = fs::canonical(folder / relative, failure);
  if (failure) {
    throw Error(fmt::format("Its external data, \"{}\", cannot be found: {}. Put that file beside the model.",
                            printable(location), failure.message()));
  }
  // A download cache links the model and its data to files that lie side by side elsewhere.
  const bool is_inside = *resolved.lexically_relative(fs::canonical(folder)).begin() != "..";
  if (!is_inside && resolved.parent_path() != fs::canonical(model).parent_path()) throw refuse();
  return resolved;
}

}  // namespace headrace::onnx
