// A transposition costs four shuffles for each vector with AVX-512; all else is bound by loads and stores.
#include "backends/cpu/simd/pack.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/pack.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

// Each round moves one bit of the column number into the row number.
HWY_INLINE void transpose([[maybe_unused]] Floats (&rows)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kFloats, rows[2 * i + 1], rows[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kFloats, rows[2 * i + 1], rows[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#endif
}

template <DType kDType>
void transpose_square(const void* from, int64_t from_stride, float* to, int64_t to_stride) {
  Floats rows[kLanes];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) rows[i] = load({from, kDType}, i * from_stride);
  transpose(rows);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) store(rows[i], to + i * to_stride);
}

// Where the columns of `from` are contiguous.
void pack_columns(const Matrix& from, float* to, int64_t to_stride) {
  const auto whole_square = from.data.dtype == DType::kFloat32   ? transpose_square<DType::kFloat32>
                            : from.data.dtype == DType::kFloat16 ? transpose_square<DType::kFloat16>
                                                                 : transpose_square<DType::kBFloat16>;
  for (int64_t column = 0; column < padded(from.columns); column += kLanes) {
    const Source strip = from.data + column * from.column_stride;
    for (int64_t row = 0; row < from.rows; row += kLanes) {
      float* corner = to + row * to_stride + column;
      if (row + kLanes <= from.rows && column + kLanes <= from.columns) {
        whole_square((strip + row).address, from.column_stride, corner, to_stride);
        continue;
      }
      float square[kLanes * kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        const bool inside = column + i < from.columns;
        store(inside ? load(strip + i * from.column_stride, row, from.rows) : splat(0), square + i * kLanes);
      }
      transpose_square<DType::kFloat32>(square, kLanes, square, kLanes);
      for (int64_t i = 0; i < std::min(kLanes, from.rows - row); ++i) {
        store(load(square + i * kLanes), corner + i * to_stride);
      }
    }
  }
}

template <typename Bits>
HWY_INLINE Floats gather(Source from, int64_t stride, int64_t count) {
  Bits raw[kLanes] = {};
  for (int64_t i = 0; i < std::min(count, kLanes); ++i)
    std::memcpy(raw + i, from.as<Bits>() + i * stride, sizeof(Bits));
  return load({raw, from.dtype}, 0);
}

void pack_row(Source from, int64_t stride, int64_t count, float* to) {
  int64_t i = 0;
  if (stride == 1) {
    for (; i < count; i += kLanes) store(load(from, i, count), to + i);
  } else if (from.dtype == DType::kFloat32) {
    for (; i < count; i += kLanes) store(gather<float>(from + i * stride, stride, count - i), to + i);
  } else {
    for (; i < count; i += kLanes) store(gather<uint16_t>(from + i * stride, stride, count - i), to + i);
  }
  for (; i < padded(count); i += kLanes) store(splat(0), to + i);
}

void pack(const Matrix& from, float* to, int64_t to_stride) {
  if (from.column_stride != 1 && from.row_stride == 1 && from.rows > 1) {
    pack_columns(from, to, to_stride);
    return;
  }
  for (int64_t row = 0; row < from.rows; ++row) {
    pack_row(from.data + row * from.row_stride, from.column_stride, from.columns, to + row * to_stride);
  }
}

void convert(Source from, Target to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(load(from, i, count), to, i, count);
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(pack);
HWY_EXPORT(convert);

void pack(const Matrix& from, float* to, int64_t to_stride) { HWY_DYNAMIC_DISPATCH(pack)(from, to, to_stride); }

Matrix as_floats(const Matrix& matrix, float* buffer) {
  if (matrix.data.dtype == DType::kFloat32) return matrix;
  pack(matrix, buffer, padded(matrix.columns));
  return {{buffer}, matrix.rows, matrix.columns, padded(matrix.columns)};
}

void convert(Source from, Target to, int64_t count) {
  if (from.dtype == to.dtype) {
    std::memmove(to.address, from.address, count * size_bytes(to.dtype));
  } else {
    HWY_DYNAMIC_DISPATCH(convert)(from, to, count);
  }
}

}  // namespace headrace::cpu
#endif
