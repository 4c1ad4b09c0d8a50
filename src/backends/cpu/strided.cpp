#include "backends/cpu/strided.h"

#include <cstring>

#include "backends/cpu/float8.h"
#include "backends/cpu/simd/pack.h"

namespace headrace::cpu {
namespace {

template <int64_t kBytes>
void copy_each(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride * kBytes, from + i * from_stride * kBytes, kBytes);
}

// Calls `visit` with a value of the C++ type of `dtype`, which is not a float of 8 or 16 bits.
template <typename Visit>
void with_native_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kFloat64: return visit(double{});
    case DType::kInt64: return visit(int64_t{});
    case DType::kInt32: return visit(int32_t{});
    case DType::kBool: return visit(bool{});
    case DType::kUInt8: return visit(uint8_t{});
    case DType::kInt8: return visit(int8_t{});
    default: return visit(float{});
  }
}

template <typename Float8>
void widen(Source from, Target to, int64_t count) {
  std::transform(from.as<Float8>(), from.as<Float8>() + count, to.as<float>(),
                 [](Float8 x) { return static_cast<float>(x); });
}

}  // namespace

void copy_strided(Source from, int64_t from_stride, void* to, int64_t to_stride, int64_t count) {
  const int64_t bytes = size_bytes(from.dtype);
  if (from_stride == 1 && to_stride == 1) {
    std::memmove(to, from.address, count * bytes);
    return;
  }
  const auto copy = bytes == 1 ? copy_each<1> : bytes == 2 ? copy_each<2> : bytes == 4 ? copy_each<4> : copy_each<8>;
  copy(from.as<std::byte>(), from_stride, static_cast<std::byte*>(to), to_stride, count);
}

void gather_elements(const Layout& layout, const void* tensor, Range elements, void* buffer) {
  for_each_run(layout, elements, [&](int64_t offset, Range run) {
    copy_strided(Source{tensor, layout.dtype} + offset, layout.strides.back(),
                 (Target{buffer, layout.dtype} + run.begin).address, 1, run.size);
  });
}

void scatter_elements(const Layout& layout, void* tensor, Range elements, const void* buffer) {
  for_each_run(layout, elements, [&](int64_t offset, Range run) {
    copy_strided(Source{buffer, layout.dtype} + run.begin, 1, (Target{tensor, layout.dtype} + offset).address,
                 layout.strides.back(), run.size);
  });
}

void cast_elements(Source from, Target to, int64_t count) {
  const bool from_float8 = is_float(from.dtype) && size_bytes(from.dtype) == 1;
  if (is_compute_float(from.dtype) && is_compute_float(to.dtype)) {
    convert(from, to, count);
  } else if (from_float8 && to.dtype == DType::kFloat32) {
    (from.dtype == DType::kFloat8E4M3 ? widen<Float8E4M3> : widen<Float8E5M2>)(from, to, count);
  } else if (from_float8 || size_bytes(from.dtype) == 2 || size_bytes(to.dtype) == 2) {
    std::array<float, 256> floats;
    const Split blocks{count, floats.size()};
    for (int64_t i = 0; i < blocks.count(); ++i) {
      cast_elements(from + blocks[i].begin, {floats.data()}, blocks[i].size);
      cast_elements({floats.data()}, to + blocks[i].begin, blocks[i].size);
    }
  } else {
    with_native_type(from.dtype, [&]<typename From>(From) {
      with_native_type(to.dtype, [&]<typename To>(To) {
        std::transform(from.as<From>(), from.as<From>() + count, to.as<To>(),
                       [](From x) { return static_cast<To>(x); });
      });
    });
  }
}

}  // namespace headrace::cpu
