// Fetches the next block of a weight from memory while the present one is being multiplied.
#pragma once

#include "backends/cpu/matrix.h"

namespace headrace::cpu {

// The processor's own prefetcher does not look across a product, so without this the packing waits for memory.
class Prefetcher {
 public:
  // Does nothing unless the matrix's rows or its columns are contiguous.
  explicit Prefetcher(const Matrix& matrix) {
    const Matrix lines = matrix.column_stride == 1 ? matrix : matrix.transposed();
    row_ = lines.data.as<std::byte>();
    row_bytes_ = lines.columns * size_bytes(lines.data.dtype);
    stride_bytes_ = lines.row_stride * size_bytes(lines.data.dtype);
    rows_left_ = lines.column_stride == 1 && lines.columns > 0 ? lines.rows : 0;
  }

  // Asks for the next cache line to be brought into the L2 cache.
  void step() {
    if (rows_left_ <= 0) return;
    __builtin_prefetch(row_ + offset_bytes_, /*rw=*/0, /*locality=*/2);
    offset_bytes_ += kLineBytes;
    if (offset_bytes_ < row_bytes_) return;
    offset_bytes_ = 0;
    row_ += stride_bytes_;
    --rows_left_;
  }

 private:
  static constexpr int64_t kLineBytes = 64;

  const std::byte* row_;
  int64_t row_bytes_, stride_bytes_, rows_left_;
  int64_t offset_bytes_ = 0;
};

}  // namespace headrace::cpu
