// The ops that make an excitation signal: noise, running sums and linear resizing. They are scalar code, since they see
// a thousandth of a model's numbers.
#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/noise.h"

namespace headrace::cpu {
namespace {

// Where line `index` of [outer, length, inner] starts.
int64_t line_offset(const Layout& layout, int64_t index) {
  return index / layout.shape[2] * layout.strides[0] + index % layout.shape[2] * layout.strides[2];
}

template <class Op, class T>
class LineKernel : public OpKernel<Op> {
 public:
  using OpKernel<Op>::OpKernel;

  void launch(const Launch& launch) const final {
    const Layout& y = this->result();
    parallel_for(split_rows(y.shape[0] * y.shape[2], y.shape[1]), [&](Range lines) {
      for (int64_t line = lines.begin; line < lines.end(); ++line) {
        run_line(static_cast<const T*>(launch.operands[0]) + line_offset(this->operand(0), line), this->stride(0, 1),
                 static_cast<T*>(launch.result) + line_offset(y, line), y.strides[1]);
      }
    });
  }

 private:
  virtual void run_line(const T* x, int64_t x_stride, T* y, int64_t y_stride) const = 0;
};

template <class T, class Sum>
class CumulativeSumKernel final : public LineKernel<CumulativeSum, T> {
 public:
  using LineKernel<CumulativeSum, T>::LineKernel;

 private:
  void run_line(const T* x, int64_t x_stride, T* y, int64_t y_stride) const override {
    Sum sum = 0;
    for (int64_t i = 0; i < this->result().shape[1]; ++i) y[i * y_stride] = static_cast<T>(sum += x[i * x_stride]);
  }
};

class ResizeLinearKernel final : public LineKernel<ResizeLinear, float> {
 public:
  using LineKernel::LineKernel;

 private:
  void run_line(const float* x, int64_t x_stride, float* y, int64_t y_stride) const override {
    const ResizeLinear resize = op();
    const int64_t last = operand(0).shape[1] - 1;
    for (int64_t i = 0; i < resize.size; ++i) {
      const float scaled = (static_cast<float>(i) + resize.centre) * resize.multiplier / resize.divisor;
      const float place = std::clamp(scaled - resize.centre, 0.F, static_cast<float>(last));
      const int64_t left = std::min(static_cast<int64_t>(place), last);
      const float share = place - static_cast<float>(left);
      y[i * y_stride] = (1 - share) * x[left * x_stride] + share * x[std::min(left + 1, last) * x_stride];
    }
  }
};

class NoiseKernel final : public OpKernel<Noise> {
 public:
  using OpKernel::OpKernel;

  void launch(const Launch& launch) const override {
    constexpr int64_t kElementsWorthOfWork = 64;  // In one draw of four.
    const int64_t seed = *source(launch, 0).as<int64_t>();
    parallel_for(split_rows(ceil_div(op().length, 4), kElementsWorthOfWork), [&](Range quads) {
      for (int64_t quad = quads.begin; quad < quads.end(); ++quad) {
        std::array<float, 4> numbers;
        draw_quad(op(), seed, quad, numbers.data());
        std::copy_n(numbers.data(), std::min<int64_t>(4, op().length - 4 * quad),
                    target(launch).as<float>() + 4 * quad);
      }
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> prepare(const CumulativeSum& op, const KernelSpec& spec) {
  if (spec.result.dtype == DType::kInt64) return std::make_unique<CumulativeSumKernel<int64_t, uint64_t>>(op, spec);
  if (op.wide) return std::make_unique<CumulativeSumKernel<float, double>>(op, spec);
  return std::make_unique<CumulativeSumKernel<float, float>>(op, spec);
}

std::unique_ptr<Kernel> prepare(const ResizeLinear& op, const KernelSpec& spec) {
  return std::make_unique<ResizeLinearKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const Noise& op, const KernelSpec& spec) {
  return std::make_unique<NoiseKernel>(op, spec);
}

}  // namespace headrace::cpu
