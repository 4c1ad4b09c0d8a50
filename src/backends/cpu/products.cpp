// Linear with its whole epilogue, GroupedLinear and MatMul. Any compute dtype, widened tile by tile; float32 sums.
// A task multiplies a block of rows by one panel of the weight, which it transposes into the L2 cache as it goes.
// Compute-bound from about 16 rows; with fewer, bound by reading the weight once.
#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/tiling.h"

namespace headrace::cpu {
namespace {

class LinearKernel final : public OpKernel<Linear> {
 public:
  using OpKernel::OpKernel;

  std::string_view name() const override { return tiling_.uses_onednn() ? "linear_onednn" : "linear"; }
  int64_t scratch_bytes() const override { return tiling_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    const Matrix weight = matrix(launch, Linear::kWeight).transposed();
    const Source bias = source(launch, Linear::kBias);
    tiling_.run(launch.scratch, [&](Range rows, int64_t panel, float* own) {
      const Matrix x = matrix(launch, Linear::kX).row_block(rows);
      const Range columns = panels_[panel];
      const Range gates{panels_.total + columns.begin, columns.size};
      finish({.rows = rows.size,
              .columns = columns.size,
              .sums = tiling_.product(x, weight.column_block(columns), own),
              .gates = op().gated ? tiling_.product(x, weight.column_block(gates), own, 1) : nullptr,
              .bias = bias + columns.begin,
              .gate_bias = op().gated ? bias + gates.begin : Source{},
              .activation = op().activation,
              .residual = source(launch, Linear::kResidual) + rows.begin * stride(Linear::kResidual, 0) + columns.begin,
              .residual_stride = stride(Linear::kResidual, 0),
              .result = target(launch) + rows.begin * result().strides[0] + columns.begin,
              .result_stride = result().strides[0]});
    });
  }

 private:
  Split panels_{result().shape[1], kPanelColumns};
  // If gated, each half of the weight is a product of its own.
  Tiling tiling_{matrix_shape(Linear::kX), matrix_shape(Linear::kWeight, 1, 0).column_block({0, panels_.total}),
                 panels_.count()};
};

class GroupedLinearKernel final : public OpKernel<GroupedLinear> {
 public:
  using OpKernel::OpKernel;

  int64_t scratch_bytes() const override { return tiling_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    tiling_.run(launch.scratch, [&](Range rows, int64_t index, float* own) {
      const Panel& panel = panels_[index];
      const Matrix weight = matrix(launch, GroupedLinear::weight(panel.part)).row_block(panel.columns).transposed();
      finish({.rows = rows.size,
              .columns = panel.columns.size,
              .sums = tiling_.product(matrix(launch, GroupedLinear::kX).row_block(rows), weight, own),
              .bias = source(launch, GroupedLinear::bias(panel.part)) + panel.columns.begin,
              .result = target(launch) + rows.begin * result().strides[0] + panel.result_column,
              .result_stride = result().strides[0]});
    });
  }

 private:
  struct Panel {
    size_t part;
    Range columns;  // Within the part.
    int64_t result_column;
  };

  std::vector<Panel> list_panels() const {
    std::vector<Panel> panels;
    int64_t first_column = 0;
    for (size_t part = 0; part < GroupedLinear::parts(operand_count()); ++part) {
      const Split split{operand(GroupedLinear::weight(part)).shape[0], kPanelColumns};
      for (int64_t i = 0; i < split.count(); ++i) panels.push_back({part, split[i], first_column + split[i].begin});
      first_column += split.total;
    }
    return panels;
  }

  std::vector<Panel> panels_ = list_panels();
  Tiling tiling_{matrix_shape(GroupedLinear::kX), {}, std::ssize(panels_), /*alike=*/false};
};

class MatMulKernel final : public OpKernel<MatMul> {
 public:
  using OpKernel::OpKernel;

  std::string_view name() const override { return tiling_.uses_onednn() ? "matmul_onednn" : "matmul"; }
  int64_t scratch_bytes() const override { return tiling_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    tiling_.run(launch.scratch, [&](Range rows, int64_t panel, float* own) {
      const int64_t batch = panel / panels_.count();
      const Range columns = panels_[panel % panels_.count()];
      const auto offset = [&](const Layout& layout) {
        return batch / result().shape[1] * layout.strides[0] + batch % result().shape[1] * layout.strides[1];
      };
      const Matrix a = matrix(launch, MatMul::kA, 2, 3, offset(operand(MatMul::kA)));
      const Matrix b = matrix(launch, MatMul::kB, 2, 3, offset(operand(MatMul::kB)));
      finish({.rows = rows.size,
              .columns = columns.size,
              .sums = tiling_.product(a.row_block(rows), b.column_block(columns), own),
              .result = target(launch) + offset(result()) + rows.begin * result().strides[2] + columns.begin,
              .result_stride = result().strides[2]});
    });
  }

 private:
  Split panels_{result().shape[3], kPanelColumns};
  Tiling tiling_{matrix_shape(MatMul::kA, 2, 3), matrix_shape(MatMul::kB, 2, 3),
                 result().shape[0] * result().shape[1] * panels_.count()};
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Linear& op, const KernelSpec& spec) {
  return std::make_unique<LinearKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const GroupedLinear& op, const KernelSpec& spec) {
  return std::make_unique<GroupedLinearKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const MatMul& op, const KernelSpec& spec) {
  return std::make_unique<MatMulKernel>(op, spec);
}

}  // namespace headrace::cpu
