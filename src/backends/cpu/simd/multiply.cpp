// Keeps 6 rows of 4 vectors (2 without AVX-512) of float32 sums in registers. Elements of a are broadcast from where
// they lie, so only b is ever packed. A step makes 24 multiply-adds from 256 bytes of b and 24 of a: compute-bound as
// long as b stays in the L2 cache, wherever a comes from.
#include "backends/cpu/simd/multiply.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/multiply.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostVectors = kLanes == 16 ? 4 : 2;

template <int64_t kRows, int64_t kVectors>
void multiply_block(const PanelProduct& product, int64_t row, int64_t column, Prefetcher& next) {
  const int64_t row_stride = product.a.row_stride;
  const int64_t depth_stride = product.a.column_stride;
  const float* a = product.a.data.as<float>() + row * row_stride;
  const float* b = product.b + column;
  float* out = product.sums + row * kPanelColumns + column;
  Floats sums[kRows * kVectors];
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = splat(0);
  Prefetcher ahead = next;  // A local copy stays in registers.
  for (int64_t left = product.a.columns; left > 0; --left, a += depth_stride, b += kPanelColumns) {
    ahead.step();
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      sums[i] = hn::MulAdd(splat(a[i / kVectors * row_stride]), load(b + i % kVectors * kLanes), sums[i]);
    }
  }
  next = ahead;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kVectors; ++i) {
    float* place = out + i / kVectors * kPanelColumns + i % kVectors * kLanes;
    store(accumulate ? sums[i] + load(place) : sums[i], place);
  }
}

// Picks the instance for `rows` and `vectors`, each at most its template argument.
template <int64_t kRows, int64_t kVectors>
HWY_INLINE auto block_function(int64_t rows, int64_t vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return block_function<kRows - 1, kVectors>(rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return block_function<kRows, kVectors - 1>(rows, vectors);
  }
  return &multiply_block<kRows, kVectors>;
}

void multiply(const PanelProduct& product, Prefetcher& next) {
  const int64_t columns = padded(product.columns);
  for (int64_t row = 0; row < product.a.rows;) {
    // The last two blocks share their rows evenly, since a block of one or two rows is bound by loads.
    const int64_t left = product.a.rows - row;
    const int64_t rows = left <= kProductRows ? left : std::min(kProductRows, (left + 1) / 2);
    for (int64_t column = 0; column < columns; column += kMostVectors * kLanes) {
      block_function<kProductRows, kMostVectors>(rows, (columns - column) / kLanes)(product, row, column, next);
    }
    row += rows;
  }
}

void multiply_rows(const Matrix& a, const float* vector, float* sums) {
  const int64_t width = a.columns;
  const int64_t whole = width - width % kLanes;
  for (int64_t row = 0; row < a.rows; row += kDotRows) {
    const float* first = a.data.as<float>() + row * a.row_stride;
    Floats lanes[kDotRows];
#pragma GCC unroll 4
    for (int64_t j = 0; j < kDotRows; ++j) {
      lanes[j] = whole < width ? load({first + j * a.row_stride}, whole, width) * load(vector + whole) : splat(0);
    }
    for (int64_t i = 0; i < whole; i += kLanes) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < kDotRows; ++j)
        lanes[j] = hn::MulAdd(load(first + j * a.row_stride + i), load(vector + i), lanes[j]);
    }
#pragma GCC unroll 4
    for (int64_t j = 0; j < kDotRows; ++j) sums[row + j] = hn::GetLane(hn::SumOfLanes(kFloats, lanes[j]));
  }
}

void add_scaled_columns(const Matrix& x, const float* factors, float* sums) {
  const Matrix from = x;  // A local copy stays in registers across the stores.
  for (int64_t row = 0; row < from.rows; ++row, sums += kPanelColumns) {
    const Source values = from.data + row * from.row_stride;
    for (int64_t i = 0; i < from.columns; i += kLanes) {
      store(hn::MulAdd(load(values, i, from.columns), load(factors + i), load(sums + i)), sums + i);
    }
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(multiply);
HWY_EXPORT(multiply_rows);
HWY_EXPORT(add_scaled_columns);

void multiply_rows(const Matrix& a, const float* vector, float* sums) {
  HWY_DYNAMIC_DISPATCH(multiply_rows)(a, vector, sums);
}

void multiply(const PanelProduct& product, Prefetcher& next) { HWY_DYNAMIC_DISPATCH(multiply)(product, next); }

void add_scaled_columns(const Matrix& x, const float* factors, float* sums) {
  HWY_DYNAMIC_DISPATCH(add_scaled_columns)(x, factors, sums);
}

}  // namespace headrace::cpu
#endif
