// Copies of operands into the form that the multiplying kernels read. They are scratch, made again on every launch.
#pragma once

#include "backends/cuda/device.h"

namespace headrace::cuda {

// The channels of a packed tensor: whole vectors.
inline int64_t packed_channels(const Layout& layout) {
  return round_up(layout.shape[3], kVectorBytes / size_bytes(layout.dtype));
}

// Whether [columns, 3, 3, channels] lies as PyTorch keeps a weight, taps innermost, in aligned vectors of channels.
bool is_row_major_3x3(const Layout& layout);

// Four axes with any strides -> row-major, with the last padded with zeros to packed_channels.
void launch_pack(const Layout& layout, const void* from, void* to, cudaStream_t stream);

// A weight [columns, 3, 3, channels] with any strides -> [columns, phase, 2, 2, packed_channels].
// On an image whose pixels were repeated 2x2, the taps that fall on the same pixel act as their sum. Which ones do
// depends on the phase, 2 * (y % 2) + x % 2, of the result's pixel.
void launch_fold(const Layout& layout, const void* from, void* to, cudaStream_t stream);

}  // namespace headrace::cuda
