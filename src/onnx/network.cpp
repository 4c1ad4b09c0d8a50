#include "onnx/network.h"

#include <fmt/core.h>

namespace headrace::onnx {
namespace {

template <class T>
const T& single(const std::vector<T>& items, std::string_view attribute, std::string_view kind) {
  if (items.size() != 1) throw ShapeError(fmt::format("The attribute {} must be one {}.", attribute, kind));
  return items[0];
}

}  // namespace

const Attribute* NetworkNode::find(std::string_view attribute) const {
  const auto found = std::ranges::find(attributes, attribute, &Attribute::name);
  return found == attributes.end() ? nullptr : &*found;
}

int64_t NetworkNode::integer(std::string_view attribute, std::optional<int64_t> otherwise) const {
  if (const Attribute* found = find(attribute)) return single(found->integers, attribute, "integer");
  if (!otherwise) throw ShapeError(fmt::format("The attribute {} is missing.", attribute));
  return *otherwise;
}

float NetworkNode::real(std::string_view attribute, float otherwise) const {
  const Attribute* found = find(attribute);
  return found == nullptr ? otherwise : single(found->floats, attribute, "float");
}

std::string_view NetworkNode::text(std::string_view attribute, std::string_view otherwise) const {
  const Attribute* found = find(attribute);
  return found == nullptr ? otherwise : single(found->texts, attribute, "string");
}

Dims NetworkNode::integers(std::string_view attribute, const Dims& otherwise) const {
  const Attribute* found = find(attribute);
  return found == nullptr ? otherwise : Dims(found->integers);
}

std::optional<DType> dtype_of_code(int64_t code) {
  switch (code) {
    case 1: return DType::kFloat32;
    case 2: return DType::kUInt8;
    case 3: return DType::kInt8;
    case 6: return DType::kInt32;
    case 7: return DType::kInt64;
    case 9: return DType::kBool;
    case 10: return DType::kFloat16;
    case 11: return DType::kFloat64;
    case 16: return DType::kBFloat16;
    default: return {};
  }
}

std::string name_of_code(int64_t code) {
  constexpr std::array kNames{"undefined",      "float32",  "uint8",        "int8",           "uint16",
                              "int16",          "int32",    "int64",        "string",         "bool",
                              "float16",        "float64",  "uint32",       "uint64",         "complex64",
                              "complex128",     "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
                              "float8e5m2fnuz", "uint4",    "int4"};
  return code >= 0 && code < std::ssize(kNames) ? kNames.at(code) : fmt::format("number {}", code);
}

std::string printable(std::string_view text) {
  constexpr size_t kLongest = 100;
  std::string shown;
  for (const char letter : text.substr(0, kLongest)) {
    shown += letter >= ' ' && letter <= '~' ? std::string(1, letter)
                                            : fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
  }
  return text.size() > kLongest ? shown + "..." : shown;
}

}  // namespace headrace::onnx
