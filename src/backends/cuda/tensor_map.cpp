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

// Copies only move bits, so the element's size is all that matters.
CUtensorMapDataType element_type(DType dtype) {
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

}  // namespace

CUtensorMap make_tensor_map(DType dtype, const void* base, std::initializer_list<TensorMapAxis> axes,
                            int swizzle_bytes) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  std::array<cuuint64_t, kMaxAxes> sizes{};
  std::array<cuuint64_t, kMaxAxes> stride_bytes{};
  std::array<cuuint32_t, kMaxAxes> box{};
  std::array<cuuint32_t, kMaxAxes> steps{};
  cuuint32_t rank = 0;
  for (const TensorMapAxis& axis : axes) {
    sizes.at(rank) = axis.size;
    // The driver checks even a stride that is never used.
    stride_bytes[rank] = axis.size == 1 ? kVectorBytes : axis.stride * size_bytes(dtype);
    box[rank] = axis.box;
    steps[rank] = axis.step;
    ++rank;
  }
  CUtensorMap map;
  const CUresult status =
      encode(&map, element_type(dtype), rank, const_cast<void*>(base), sizes.data(), &stride_bytes[1], box.data(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(swizzle_bytes),
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw InternalError(fmt::format(
        "The driver refused (error {}) a tensor map of sizes {}, byte strides {} and box {}.", static_cast<int>(status),
        std::span(sizes).first(rank), std::span(stride_bytes).first(rank), std::span(box).first(rank)));
  }
  return map;
}

}  // namespace headrace::cuda
