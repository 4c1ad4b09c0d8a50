// Element types.
#pragma once

#include <cstdint>
#include <string_view>

namespace headrace {

// kFloat64 is for storage only: it is copied exactly, but all arithmetic on floats is float32.
// kBool is one byte that holds 0 or 1.
// The 8-bit numbers are for storage too: Elementwise loads all four, and stores the two integers.
enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt64,
  kInt32,
  kBool,
  kUInt8,
  kInt8,
  kFloat8E4M3,
  kFloat8E5M2
};

constexpr int64_t size_bytes(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kInt64: return 8;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kUInt8:
    case DType::kInt8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kBool: return 1;
  }
  return 0;
}

// The types that products, convolutions, norms and attention accept.
constexpr bool is_compute_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool is_float(DType dtype) {
  return is_compute_float(dtype) || dtype == DType::kFloat64 || dtype == DType::kFloat8E4M3 ||
         dtype == DType::kFloat8E5M2;
}

constexpr std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "float32";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kFloat64: return "float64";
    case DType::kInt64: return "int64";
    case DType::kInt32: return "int32";
    case DType::kBool: return "bool";
    case DType::kUInt8: return "uint8";
    case DType::kInt8: return "int8";
    case DType::kFloat8E4M3: return "float8_e4m3fn";
    case DType::kFloat8E5M2: return "float8_e5m2";
  }
  return "";
}

}  // namespace headrace
