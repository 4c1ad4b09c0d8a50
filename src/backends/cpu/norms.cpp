// Group norm and layer norm, fused with an activation. Strided rows of any compute dtype. Short float32 sums about a
// nearby origin are combined in float64. Memory-bound: group norm reads twice and writes once, layer norm once each.
#include <cmath>

#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/simd/normalize.h"
#include "backends/cpu/simd/pack.h"

namespace headrace::cpu {
namespace {

struct Moments {
  double count = 0, mean = 0;
  double squares = 0;  // Of the differences from the mean.

  void add(const Moments& other) {
    const double difference = other.mean - mean;
    const double share = other.count / (count + other.count);
    squares += other.squares + difference * difference * count * share;
    mean += difference * share;
    count += other.count;
  }
};

// Each image is cut into strips, one for each task.
template <typename OpType>
class StripKernel : public OpKernel<OpType> {
 public:
  using OpKernel<OpType>::OpKernel;

  int64_t scratch_bytes() const override { return workers_.scratch_bytes() + tasks_ * groups_ * kMomentsBytes; }

 protected:
  Matrix strip(const Launch& launch, int64_t task) const {
    return this->matrix(launch, 0, 1, 2, image_of(task) * this->stride(0, 0)).row_block(rows_of(task));
  }
  int64_t image_of(int64_t task) const { return task / strips_.count(); }
  Range rows_of(int64_t task) const { return strips_[task % strips_.count()]; }
  void for_each_strip(const Launch& launch, const auto& work) const { workers_.run(tasks_, launch.scratch, work); }

  // In scratch, one for each group. Those of the image's later strips follow.
  Moments* moments_of(const Launch& launch, int64_t image) const {
    std::byte* start = static_cast<std::byte*>(launch.scratch) + workers_.scratch_bytes();
    return reinterpret_cast<Moments*>(start) + image * strips_.count() * groups_;
  }

  void measure_images(const Launch& launch) const {
    Moments* strips = moments_of(launch, 0);
    for_each_strip(launch,
                   [&](int64_t task, float* own) { measure(strip(launch, task), own, strips + task * groups_); });
    for (int64_t task = 0; task < tasks_; ++task) {
      Moments* image = moments_of(launch, image_of(task));
      for (int64_t g = 0; rows_of(task).begin > 0 && g < groups_; ++g) image[g].add(strips[task * groups_ + g]);
    }
  }

 private:
  static constexpr int64_t kMomentsBytes = sizeof(Moments);
  static constexpr int64_t kRowsInOneSum = 128;
  static constexpr int64_t kMostStrips = 256;

  void measure(const Matrix& x, float* own, Moments* moments) const {
    float* origins = own;
    float* sums = own + padded(channels_);
    float* squares = own + 2 * padded(channels_);
    std::uninitialized_fill_n(moments, groups_, Moments{});
    const Split blocks{x.rows, kRowsInOneSum};
    for (int64_t i = 0; i < blocks.count(); ++i) {
      sum_columns(x.row_block(blocks[i]), origins, sums, squares);
      const auto rows = static_cast<double>(blocks[i].size);
      for (int64_t group = 0; group < groups_; ++group) {
        // Move every channel's sums to the origin of the group's first.
        const double origin = origins[group * group_channels_];
        double sum = 0;
        double square = 0;
        for (int64_t c = group * group_channels_; c < (group + 1) * group_channels_; ++c) {
          const double move = origins[c] - origin;
          sum += sums[c] + rows * move;
          square += squares[c] + move * (2.0 * sums[c] + rows * move);
        }
        const double count = rows * static_cast<double>(group_channels_);
        moments[group].add({count, origin + sum / count, square - sum * sum / count});
      }
    }
  }

  int64_t positions_ = this->operand(0).shape[1];
  int64_t channels_ = this->operand(0).shape[2];
  int64_t groups_ = this->op().groups;
  int64_t group_channels_ = channels_ / groups_;
  // Not a function of the thread count, so that the bits are not either.
  Split strips_{positions_, round_up(ceil_div(positions_, kMostStrips), kRowsInOneSum)};
  int64_t tasks_ = this->operand(0).shape[0] * strips_.count();
  Workers workers_{tasks_, 3 * padded(channels_)};
};

class GroupMomentsKernel final : public StripKernel<GroupMoments> {
 public:
  using StripKernel::StripKernel;

  void launch(const Launch& launch) const override {
    measure_images(launch);
    for (int64_t image = 0; image < result().shape[0]; ++image) {
      for (int64_t group = 0; group < op().groups; ++group) {
        const auto [count, mean, squares] = moments_of(launch, image)[group];
        float* to = static_cast<float*>(launch.result) + image * result().strides[0] + group * result().strides[2];
        to[GroupMoments::kCount] = static_cast<float>(count);
        to[GroupMoments::kMean] = static_cast<float>(mean);
        to[GroupMoments::kVariance] = static_cast<float>(std::max(squares, 0.0) / count);
      }
    }
  }
};

// One pass finds each strip's moments, unless they are given; the next scales the strips.
class GroupNormKernel final : public StripKernel<GroupNorm> {
 public:
  using StripKernel::StripKernel;

  void launch(const Launch& launch) const override {
    has(GroupNorm::kMoments) ? merge_given_moments(launch) : measure_images(launch);
    for_each_strip(launch, [&](int64_t task, float* own) {
      const ColumnScaling scaling{own, own + padded(channels_), own + 2 * padded(channels_)};
      fill_scaling(launch, moments_of(launch, image_of(task)), scaling);
      const int64_t offset = image_of(task) * result().strides[0] + rows_of(task).begin * result().strides[1];
      scale_columns(strip(launch, task), scaling, op().activation, target(launch) + offset, result().strides[1]);
    });
  }

 private:
  void merge_given_moments(const Launch& launch) const {
    const Layout& layout = operand(GroupNorm::kMoments);
    for (int64_t image = 0; image < layout.shape[0]; ++image) {
      Moments* merged = moments_of(launch, image);
      std::uninitialized_fill_n(merged, op().groups, Moments{});
      for (int64_t part = 0; part < layout.shape[1]; ++part) {
        const float* from = static_cast<const float*>(launch.operands[GroupNorm::kMoments]) +
                            image * layout.strides[0] + part * layout.strides[1];
        for (int64_t group = 0; group < op().groups; ++group, from += layout.strides[2]) {
          const double count = from[GroupMoments::kCount];
          merged[group].add({count, from[GroupMoments::kMean], count * from[GroupMoments::kVariance]});
        }
      }
    }
  }

  void fill_scaling(const Launch& launch, const Moments* moments, const ColumnScaling& scaling) const {
    std::fill_n(scaling.means, padded(channels_), 0.F);
    std::fill_n(scaling.factors, padded(channels_), 1.F);
    std::fill_n(scaling.offsets, padded(channels_), 0.F);
    if (has(GroupNorm::kWeight)) convert(source(launch, GroupNorm::kWeight), {scaling.factors}, channels_);
    if (has(GroupNorm::kBias)) convert(source(launch, GroupNorm::kBias), {scaling.offsets}, channels_);
    for (int64_t group = 0; group < op().groups; ++group) {
      const auto [count, mean, squares] = moments[group];
      const auto factor = static_cast<float>(1 / std::sqrt(std::max(squares, 0.0) / count + op().epsilon));
      const auto rounded_mean = static_cast<float>(mean);
      for (int64_t c = group * group_channels_; c < (group + 1) * group_channels_; ++c) {
        scaling.means[c] = rounded_mean;
        scaling.factors[c] *= factor;
        scaling.offsets[c] += static_cast<float>(rounded_mean - mean) * scaling.factors[c];
      }
    }
  }

  int64_t channels_ = result().shape[2];
  int64_t group_channels_ = channels_ / op().groups;
};

class LayerNormKernel final : public OpKernel<LayerNorm> {
 public:
  using OpKernel::OpKernel;

  void launch(const Launch& launch) const override {
    const Matrix x = matrix(launch, LayerNorm::kX);
    const Source weight = source(launch, LayerNorm::kWeight);
    const Source bias = source(launch, LayerNorm::kBias);
    parallel_for(split_rows(x.rows, x.columns), [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end(); ++row) {
        normalize_row(op(), x.data + row * x.row_stride, weight, bias, target(launch) + row * result().strides[0],
                      x.columns);
      }
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> prepare(const GroupMoments& op, const KernelSpec& spec) {
  return std::make_unique<GroupMomentsKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const GroupNorm& op, const KernelSpec& spec) {
  return std::make_unique<GroupNormKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const LayerNorm& op, const KernelSpec& spec) {
  return std::make_unique<LayerNormKernel>(op, spec);
}

}  // namespace headrace::cpu
