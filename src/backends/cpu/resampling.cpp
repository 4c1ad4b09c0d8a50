// Nearest resizing and pooling of channels-last images; pooling sums in float32. Memory-bound.
#include <limits>

#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/pixels.h"
#include "backends/cpu/simd/instructions.h"
#include "backends/cpu/simd/pack.h"
#include "backends/cpu/strided.h"

namespace headrace::cpu {
namespace {

template <typename Visit>
void for_each_pixel(const Layout& image, Visit visit) {
  parallel_for(split_rows(pixel_count(image), image.shape[3]), [&](Range pixels) {
    for (int64_t i = pixels.begin; i < pixels.end(); ++i) visit(pixel_at(image, i));
  });
}

class ResizeNearestKernel final : public OpKernel<ResizeNearest> {
 public:
  using OpKernel::OpKernel;

  void launch(const Launch& launch) const override {
    for_each_pixel(result(), [&](Pixel to) {
      const Pixel from{to.image, nearest(to.y, 0), nearest(to.x, 1)};
      copy_strided(source(launch, 0) + offset_of(operand(0), from), 1,
                   (target(launch) + offset_of(result(), to)).address, 1, result().shape[3]);
    });
  }

 private:
  int64_t nearest(int64_t position, size_t axis) const {
    return std::min(static_cast<int64_t>(static_cast<float>(position) * op().step[axis]),
                    operand(0).shape[axis + 1] - 1);
  }
};

class Pool2dKernel final : public OpKernel<Pool2d> {
 public:
  using OpKernel::OpKernel;

  void launch(const Launch& launch) const override {
    const Split channels{result().shape[3], kBlockChannels};
    for_each_pixel(result(), [&](Pixel to) {
      for (int64_t i = 0; i < channels.count(); ++i) pool(launch, to, channels[i]);
    });
  }

 private:
  static constexpr int64_t kBlockChannels = 512;

  // The part of the window that is not padding.
  Range window(int64_t position, size_t axis) const {
    const int64_t start = position * op().stride[axis] - op().pad[axis];
    const int64_t begin = std::max<int64_t>(start, 0);
    return {begin, std::min(start + op().window[axis], operand(0).shape[axis + 1]) - begin};
  }

  void pool(const Launch& launch, Pixel to, Range channels) const {
    const bool mean = op().kind == Pool2d::Kind::kMean;
    alignas(64) std::array<float, kBlockChannels> pooled;
    alignas(64) std::array<float, kBlockChannels> other;
    const auto combine = [&](Opcode opcode) {
      execute({opcode}, {pooled.data(), other.data()}, pooled.data(), channels.size);
    };
    std::fill_n(pooled.data(), padded(channels.size), mean ? 0 : -std::numeric_limits<float>::infinity());
    const Range rows = window(to.y, 0);
    const Range columns = window(to.x, 1);
    for (int64_t y = rows.begin; y < rows.end(); ++y) {
      for (int64_t x = columns.begin; x < columns.end(); ++x) {
        const Source from = source(launch, 0) + offset_of(operand(0), {to.image, y, x}) + channels.begin;
        pack({from, 1, channels.size}, other.data(), 0);
        combine(mean ? Opcode::kAdd : Opcode::kMax);
      }
    }
    if (mean) {
      std::fill_n(other.data(), padded(channels.size), static_cast<float>(op().window[0] * op().window[1]));
      combine(Opcode::kDiv);
    }
    convert({pooled.data()}, target(launch) + offset_of(result(), to) + channels.begin, channels.size);
  }
};

}  // namespace

std::unique_ptr<Kernel> prepare(const ResizeNearest& op, const KernelSpec& spec) {
  return std::make_unique<ResizeNearestKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const Pool2d& op, const KernelSpec& spec) {
  return std::make_unique<Pool2dKernel>(op, spec);
}

}  // namespace headrace::cpu
