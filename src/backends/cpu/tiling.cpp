#include "backends/cpu/tiling.h"

#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/simd/pack.h"

namespace headrace::cpu {
namespace {

// The packed panel, the next one on its way and a block of sums then fit a 256 KiB L2 cache.
constexpr int64_t kMostDepth = 320;

}  // namespace

Split split_product_rows(int64_t rows, int64_t panels) {
  constexpr int64_t kTasksForEachThread = 4;
  const int64_t wanted = round_up(ceil_div(rows, ceil_div(kTasksForEachThread * thread_count(), panels)), kProductRows);
  return Split::evenly(rows, std::clamp(wanted, 8 * kProductRows, 48 * kProductRows), kProductRows);
}

Tiling::Tiling(const Matrix& a, const Matrix& b, int64_t panels, bool alike)
    : rows_(split_product_rows(a.rows, panels)),
      depth_(Split::evenly(a.columns, kMostDepth, kPadFloats)),
      panels_(panels),
      native_(alike ? make_bfloat16_product(a, b, rows_.step) : nullptr),
      workers_(rows_.count() * panels, 2 * rows_.step * kPanelColumns + spare_floats(a.data.dtype)) {}

int64_t Tiling::spare_floats(DType dtype) const {
  if (native_) return native_->scratch_floats();
  return depth_.step * (kPanelColumns + (dtype == DType::kFloat32 ? 0 : rows_.step));
}

void Tiling::run(void* scratch, const std::function<void(Range, int64_t, float*)>& work) const {
  workers_.run(rows_.count() * panels_, scratch,
               [&](int64_t task, float* own) { work(rows_[task / panels_], task % panels_, own); });
}

const float* Tiling::product(const Matrix& a, const Matrix& b, float* own, int64_t place) const {
  float* sums = own + place * rows_.step * kPanelColumns;
  float* spare = own + 2 * rows_.step * kPanelColumns;
  if (native_) {
    native_->multiply(a, b, sums, spare);
    return sums;
  }
  float* widened = spare + depth_.step * kPanelColumns;
  for (int64_t i = 0; i < depth_.count(); ++i) {
    pack(b.row_block(depth_[i]), spare, kPanelColumns);
    Prefetcher next(b.row_block(depth_.after(i)));
    multiply({as_floats(a.column_block(depth_[i]), widened), spare, sums, b.columns, i > 0}, next);
  }
  return sums;
}

}  // namespace headrace::cpu
