#include "backends/cuda/tensor_map.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <span>

#include "backends/cuda/device.h"
#include "core/error.h"
#include "core/layout.h"

namespace headrace::cuda {
namespace {

constexpr size_t kMaxAxes = 5;

CUtensorMapDataType element_type(DType dtype, Rounding rounding) {
  if (dtype == DType::kFloat32 && rounding == Rounding::kFloat32ToTf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  // Other copies only move bits, so the element's size is all that matters.
  switch (size_bytes(dtype)) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

CUtensorMapSwizzle swizzle_mode(int swizzle_bytes) {
  switch (swizzle_bytes) {
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

// The axes as the driver takes them.
struct DriverAxes {
  std::array<cuuint64_t, kMaxAxes> sizes{};
  std::array<cuuint64_t, kMaxAxes> stride_bytes{};
  std::array<cuuint32_t, kMaxAxes> box{};
  std::array<cuuint32_t, kMaxAxes> steps{};
  cuuint32_t rank = 0;

  DriverAxes(DType dtype, std::span<const TensorMapAxis> axes) {
    for (const TensorMapAxis& axis : axes) {
      sizes.at(rank) = axis.size;
      // The driver checks even a stride that is never used.
      stride_bytes[rank] = axis.size == 1 ? kVectorBytes : axis.stride * size_bytes(dtype);
      box[rank] = axis.box;
      steps[rank] = axis.step;
      ++rank;
    }
  }

  void require_accepted(CUresult status) const {
    if (status == CUDA_SUCCESS) return;
    throw InternalError(fmt::format(
        "The driver refused (error {}) a tensor map of sizes {}, byte strides {} and box {}.", static_cast<int>(status),
        std::span(sizes).first(rank), std::span(stride_bytes).first(rank), std::span(box).first(rank)));
  }
};

}  // namespace

CUtensorMap make_tensor_map(DType dtype, const void* base, std::initializer_list<TensorMapAxis> axes, int swizzle_bytes,
                            Rounding rounding) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  const DriverAxes given(dtype, axes);
  CUtensorMap map;
  given.require_accepted(encode(&map, element_type(dtype, rounding), given.rank, const_cast<void*>(base),
                                given.sizes.data(), &given.stride_bytes[1], given.box.data(), given.steps.data(),
                                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(swizzle_bytes),
                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

CUtensorMap make_window_map(DType dtype, const void* base, const std::array<TensorMapAxis, 4>& axes,
                            const std::array<WindowCorners, 2>& corners, int windows, Rounding rounding) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeIm2col)>(driver_function("cuTensorMapEncodeIm2col"));
  const DriverAxes given(dtype, axes);
  const std::array first{corners[0].first, corners[1].first};
  const std::array last{corners[0].last, corners[1].last};
  CUtensorMap map;
  given.require_accepted(encode(&map, element_type(dtype, rounding), given.rank, const_cast<void*>(base),
                                given.sizes.data(), &given.stride_bytes[1], first.data(), last.data(), given.box[0],
                                windows, given.steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

}  // namespace headrace::cuda
