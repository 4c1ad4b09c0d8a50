// Places in channels-last images, [batch, height, width, channels].
#pragma once

#include "backends/cpu/threads.h"
#include "core/layout.h"

namespace headrace::cpu {

struct Pixel {
  int64_t image = 0, y = 0, x = 0;
};

inline int64_t pixel_count(const Layout& images) { return images.shape[0] * images.shape[1] * images.shape[2]; }

// Pixels are counted row by row, and image by image.
inline Pixel pixel_at(int64_t height, int64_t width, int64_t index) {
  return {index / width / height, index / width % height, index % width};
}
inline Pixel pixel_at(const Layout& images, int64_t index) { return pixel_at(images.shape[1], images.shape[2], index); }

// Calls visit(first, run) for each stretch of `pixels` that lies in one row. `run` is counted from pixels.begin.
template <typename Visit>
void for_each_row(const Layout& images, Range pixels, Visit visit) {
  for (int64_t done = 0; done < pixels.size;) {
    const Pixel first = pixel_at(images, pixels.begin + done);
    const int64_t count = std::min(pixels.size - done, images.shape[2] - first.x);
    visit(first, Range{done, count});
    done += count;
  }
}

inline int64_t offset_of(const Layout& images, Pixel pixel) {
  return pixel.image * images.strides[0] + pixel.y * images.strides[1] + pixel.x * images.strides[2];
}

}  // namespace headrace::cpu
