// Kernels along the last axis. Softmax keeps a row in float32; reductions sum in float64 or int64. Memory-bound.
#include <cmath>

#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/simd/pack.h"
#include "backends/cpu/simd/softmax.h"
#include "backends/cpu/strided.h"

namespace headrace::cpu {
namespace {

class SoftmaxKernel final : public OpKernel<Softmax> {
 public:
  using OpKernel::OpKernel;

  int64_t scratch_bytes() const override { return workers_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    const Matrix x = matrix(launch, 0);
    workers_.run(rows_.count(), launch.scratch, [&](int64_t task, float* buffer) {
      for (int64_t row = rows_[task].begin; row < rows_[task].end(); ++row) {
        softmax_row(x.data + row * x.row_stride, target(launch) + row * result().strides[0], x.columns, buffer);
      }
    });
  }

 private:
  Split rows_ = split_rows(result().shape[0], result().shape[1]);
  Workers workers_{rows_.count(), padded(result().shape[1])};
};

// Floats are reduced as doubles. Integer sums are unsigned, so that they wrap.
template <typename Number, typename Sum>
class Reduction {
 public:
  explicit Reduction(Reduce::Kind kind) : kind_(kind) {}

  void add(Number value) {
    if (kind_ == Reduce::Kind::kSum || kind_ == Reduce::Kind::kMean) {
      sum_ += static_cast<Sum>(value);
    } else if (count_ == 0 || (!std::isnan(best_) && (std::isnan(value) || beats_best(value)))) {
      best_ = value;
      best_position_ = count_;
    }
    ++count_;
  }

  void write(Target to) const {
    Number value = kind_ == Reduce::Kind::kMax || kind_ == Reduce::Kind::kMin ? best_ : static_cast<Number>(sum_);
    if (kind_ == Reduce::Kind::kMean) value /= static_cast<Number>(count_);
    const Source number{&value, std::is_integral_v<Number> ? DType::kInt64 : DType::kFloat64};
    cast_elements(kind_ == Reduce::Kind::kArgMax ? Source{&best_position_, DType::kInt64} : number, to, 1);
  }

 private:
  bool beats_best(Number value) const { return kind_ == Reduce::Kind::kMin ? value < best_ : value > best_; }

  Reduce::Kind kind_;
  Sum sum_ = 0;
  Number best_ = 0;
  int64_t best_position_ = 0;
  int64_t count_ = 0;
};

class ReduceKernel final : public OpKernel<Reduce> {
 public:
  using OpKernel::OpKernel;

  void launch(const Launch& launch) const override {
    const int64_t inner = result().shape[1];
    parallel_for(split_rows(result().elements(), operand(0).shape[2]), [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end(); ++row) {
        const Matrix x = matrix(launch, 0, 1, 2, row / inner * stride(0, 0)).row_block({row % inner, 1});
        const Target to = target(launch) + row / inner * result().strides[0] + row % inner * result().strides[1];
        x.data.dtype == DType::kInt64 ? reduce_integers(x, to) : reduce_floats(x, to);
      }
    });
  }

 private:
  void reduce_integers(const Matrix& row, Target to) const {
    Reduction<int64_t, uint64_t> reduction(op().kind);
    for (int64_t i = 0; i < row.columns; ++i) reduction.add(row.data.as<int64_t>()[i * row.column_stride]);
    reduction.write(to);
  }

  void reduce_floats(const Matrix& row, Target to) const {
    Reduction<double, double> reduction(op().kind);
    std::array<float, 1024> buffer;
    const Split blocks{row.columns, buffer.size()};
    for (int64_t i = 0; i < blocks.count(); ++i) {
      const Matrix block = as_floats(row.column_block(blocks[i]), buffer.data());
      for (int64_t j = 0; j < block.columns; ++j) reduction.add(block.data.as<float>()[j * block.column_stride]);
    }
    reduction.write(to);
  }
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Softmax& op, const KernelSpec& spec) {
  return std::make_unique<SoftmaxKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const Reduce& op, const KernelSpec& spec) {
  return std::make_unique<ReduceKernel>(op, spec);
}

}  // namespace headrace::cpu
