// Copies and casts on the host.
#include <bit>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "onnx/host.h"

namespace headrace::onnx::host {
namespace {

struct Axis {
  int64_t size, from, to;
};

template <class T>
void copy_axes(const Axis* axis, int64_t count, const T* from, T* to) {
  if (count > 1) {
    for (int64_t i = 0; i < axis->size; ++i) copy_axes(axis + 1, count - 1, from + i * axis->from, to + i * axis->to);
  } else if (axis->from == 1 && axis->to == 1) {
    std::memcpy(to, from, axis->size * sizeof(T));
  } else {
    const auto [size, from_stride, to_stride] = *axis;
    for (int64_t i = 0; i < size; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, sizeof(T));
  }
}

struct Half {
  uint16_t bits;

  explicit Half(double number) : bits(std::signbit(number) ? 0x8000 : 0) {
    const double size = std::abs(number);
    if (!(size < 65520)) {
      bits |= std::isnan(number) ? 0x7e00 : 0x7c00;
      return;
    }
    const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
    bits |= ((exponent + 14) << 10) + static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  }
  float widened() const {
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    const float size = (bits & 0x7c00) == 0x7c00 ? std::bit_cast<float>(shifted | 0x7f800000)
                                                 : std::bit_cast<float>(shifted) * 0x1p112F;
    return (bits & 0x8000) != 0 ? -size : size;
  }
};

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(double number) {
    const auto wide = std::bit_cast<uint32_t>(static_cast<float>(number));
    bits = std::isnan(number) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  float widened() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class To, class From>
To converted(From number) {
  if constexpr (std::is_class_v<From>) {
    return converted<To>(number.widened());
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    return std::abs(number) < 0x1p63 ? static_cast<To>(static_cast<int64_t>(number)) : 0;
  } else {
    return static_cast<To>(number);
  }
}

template <class Work>
void with_elements(const Tensor& x, const Work& work) {
  switch (x.dtype()) {
    case DType::kFloat32: return work(x.data<float>());
    case DType::kFloat16: return work(x.data<Half>());
    case DType::kBFloat16: return work(x.data<BFloat16>());
    case DType::kFloat64: return work(x.data<double>());
    case DType::kInt64: return work(x.data<int64_t>());
    case DType::kInt32: return work(x.data<int32_t>());
    case DType::kBool: return work(x.data<bool>());
    case DType::kUInt8: return work(x.data<uint8_t>());
    case DType::kInt8: return work(x.data<int8_t>());
    default: throw InternalError("A tensor has a dtype that no ONNX file may use.");
  }
}

template <class T>
T first_as(const Tensor& x) {
  T result = 0;
  with_elements(x, [&](const auto* elements) { result = converted<T>(*elements); });
  return result;
}

}  // namespace

void copy(const Tensor& from, const Tensor& to) {
  if (from.elements() == 0) return;
  std::array<Axis, kMaxRank> axes{Axis{1, 1, 1}};
  int64_t count = 0;
  for (int64_t i = 0; i < from.rank(); ++i) {
    Axis axis{from.size(i), from->strides[i], to->strides[i]};
    if (axis.size == 1) continue;
    if (count > 0 && axes[count - 1].from == axis.from * axis.size && axes[count - 1].to == axis.to * axis.size) {
      axis.size *= axes[--count].size;
    }
    axes[count++] = axis;
  }
  // A short innermost loop is all overhead.
  constexpr int64_t kShortLoop = 16;
  if (count > 1 && axes[count - 1].size < std::min(kShortLoop, axes[count - 2].size)) {
    std::swap(axes[count - 1], axes[count - 2]);
  }
  switch (size_bytes(from.dtype())) {
    case 1: return copy_axes(axes.data(), count, from.data<uint8_t>(), to.data<uint8_t>());
    case 2: return copy_axes(axes.data(), count, from.data<uint16_t>(), to.data<uint16_t>());
    case 4: return copy_axes(axes.data(), count, from.data<uint32_t>(), to.data<uint32_t>());
    default: return copy_axes(axes.data(), count, from.data<uint64_t>(), to.data<uint64_t>());
  }
}

Tensor contiguous(const Tensor& x) {
  if (x.is_contiguous()) return x;
  Tensor result = Tensor::allocate(x.dtype(), x.shape(), x->from_data);
  copy(x, result);
  return result;
}

Tensor cast(const Tensor& x, DType dtype) {
  const bool uniform = x.is_uniform();
  const Tensor source = uniform ? x : contiguous(x);
  if (x.dtype() == dtype) return source;
  const Tensor result = Tensor::allocate(dtype, uniform ? Dims{} : x.shape(), x->from_data);
  with_elements(source, [&](const auto* from) {
    with_elements(result, [&, count = result.elements()]<class To>(To* to) {
      for (int64_t i = 0; i < count; ++i) to[i] = converted<To>(from[i]);
    });
  });
  return result.broadcast(x.shape());
}

double number(const Tensor& x) { return first_as<double>(x); }
int64_t integer(const Tensor& x) { return first_as<int64_t>(x); }

}  // namespace headrace::onnx::host
