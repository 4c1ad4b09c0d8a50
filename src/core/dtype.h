// Element types.
#pragma once

#include <cstdint>
#include <string_view>

namespace headrace {

// kFloat64 is for storage only: it is copied exactly, but all arithmetic on floats is float32.
// kBool is one byte that holds 0 or 1.
enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat64, kInt64, kInt32, kBool };

constexpr int64_t size_bytes(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kInt64: return 8;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kBool: return 1;
  }
  return 0;
}

// The types that products, convolutions, norms and attention accept.
constexpr bool is_compute_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool is_float(DType dtype) { return is_compute_float(dtype) || dtype == DType::kFloat64; }

constexpr std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "float32";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kFloat64: return "float64";
    case DType::kInt64: return "int64";
    case DType::kInt32: return "int32";
    case DType::kBool: return "bool";
  }
  return "";
}

}  // namespace headrace
