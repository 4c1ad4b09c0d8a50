// The statistics of an instance norm, with its style folded in. Short float32 sums about a nearby origin are combined
// in float64. Memory-bound: x is read once.
#include <cmath>

#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/simd/normalize.h"

namespace headrace::cpu {
namespace {

// Of the differences from a channel's first element.
struct Sums {
  double plain = 0, squared = 0;
};

class NormFactorsKernel final : public OpKernel<NormFactors> {
 public:
  using OpKernel::OpKernel;

  int64_t scratch_bytes() const override {
    return workers_.scratch_bytes() + tasks_ * channels_ * static_cast<int64_t>(sizeof(Sums));
  }

  void launch(const Launch& launch) const override {
    auto* sums = reinterpret_cast<Sums*>(static_cast<std::byte*>(launch.scratch) + workers_.scratch_bytes());
    workers_.run(tasks_, launch.scratch, [&](int64_t task, float* own) {
      measure(sample(launch, task / strips_.count()), strips_[task % strips_.count()], own, sums + task * channels_);
    });
    for (int64_t i = 0; i < result().shape[0]; ++i) write_factors(launch, i, sums + i * strips_.count() * channels_);
  }

 private:
  static constexpr int64_t kRowsInOneSum = 128;
  static constexpr int64_t kMostStrips = 32;

  Matrix sample(const Launch& launch, int64_t index) const {
    return matrix(launch, NormFactors::kX, 1, 2, index * stride(NormFactors::kX, 0));
  }

  void measure(const Matrix& x, Range strip, float* origins, Sums* sums) const {
    float* plain = origins + padded(channels_);
    float* squared = plain + padded(channels_);
    std::uninitialized_fill_n(sums, channels_, Sums{});
    const Split blocks{strip.size, kRowsInOneSum};
    for (int64_t i = 0; i < blocks.count(); ++i) {
      sum_columns(x.row_block(strip).row_block(blocks[i]), origins, plain, squared);
      const auto rows = static_cast<double>(blocks[i].size);
      for (int64_t c = 0; c < channels_; ++c) {
        const double move = static_cast<double>(origins[c]) - x.data.as<float>()[c];
        sums[c].plain += plain[c] + rows * move;
        sums[c].squared += squared[c] + move * (2.0 * plain[c] + rows * move);
      }
    }
  }

  void write_factors(const Launch& launch, int64_t index, const Sums* strips) const {
    const Matrix x = sample(launch, index);
    float* factors = target(launch).as<float>() + index * result().strides[0];
    for (int64_t c = 0; c < channels_; ++c) {
      const auto style = [&](size_t which) {
        return has(which) ? source(launch, which).as<float>()[index * stride(which, 0) + c * stride(which, 1)] : 0.0;
      };
      Sums total;
      for (int64_t strip = 0; strip < strips_.count(); ++strip) {
        total.plain += strips[strip * channels_ + c].plain;
        total.squared += strips[strip * channels_ + c].squared;
      }
      const double move = total.plain / static_cast<double>(x.rows);
      const double variance = std::max(total.squared / static_cast<double>(x.rows) - move * move, 0.0);
      const auto write = [&](int64_t row, double value) {
        factors[row * result().strides[1] + c] = static_cast<float>(value);
      };
      write(NormFactors::kMean, x.data.as<float>()[c] + move);
      write(NormFactors::kFactor, (op().base_gain + style(NormFactors::kGain)) / std::sqrt(variance + op().epsilon));
      write(NormFactors::kOffset, style(NormFactors::kShift));
    }
  }

  int64_t length_ = operand(NormFactors::kX).shape[1];
  int64_t channels_ = result().shape[2];
  // Not a function of the thread count, so that the bits are not either.
  Split strips_{length_, round_up(ceil_div(length_, kMostStrips), kRowsInOneSum)};
  int64_t tasks_ = result().shape[0] * strips_.count();
  Workers workers_{tasks_, 3 * padded(channels_)};
};

}  // namespace

std::unique_ptr<Kernel> prepare(const NormFactors& op, const KernelSpec& spec) {
  return std::make_unique<NormFactorsKernel>(op, spec);
}

}  // namespace headrace::cpu
