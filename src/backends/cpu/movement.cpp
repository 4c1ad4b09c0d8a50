// Kernels that compute nothing on their elements: iota, copy and gather. Any dtype; memory-bound.
#include <fmt/core.h>

#include <numeric>

#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/strided.h"
#include "core/error.h"

namespace headrace::cpu {
namespace {

class IotaKernel final : public OpKernel<Iota> {
 public:
  using OpKernel::OpKernel;

  void launch(const Launch& launch) const override {
    auto* numbers = target(launch).as<int64_t>();
    parallel_for(split_rows(op().length, 1),
                 [&](Range range) { std::iota(numbers + range.begin, numbers + range.end(), range.begin); });
  }
};

// Where the result is dense, the source's elements are gathered straight into it.
class CopyKernel final : public OpKernel<Copy> {
 public:
  CopyKernel(const Copy& op, const KernelSpec& spec)
      : OpKernel(op, spec), layouts_(coalesce(std::array{result(), operand(0)})) {}

  void launch(const Launch& launch) const override {
    const Layout& to = layouts_[0];
    const Layout& from = layouts_[1];
    parallel_for(split_rows(to.elements(), 1), [&](Range elements) {
      if (to.is_row_major()) {
        gather_elements(from, launch.operands[0], elements, (target(launch) + elements.begin).address);
        return;
      }
      std::array<int64_t, 1024> buffer;
      for (int64_t begin = elements.begin; begin < elements.end(); begin += std::ssize(buffer)) {
        const Range block{begin, std::min<int64_t>(buffer.size(), elements.end() - begin)};
        gather_elements(from, launch.operands[0], block, buffer.data());
        scatter_elements(to, launch.result, block, buffer.data());
      }
    });
  }

 private:
  std::vector<Layout> layouts_;
};

class GatherKernel final : public OpKernel<Gather> {
 public:
  using OpKernel::OpKernel;

  void launch(const Launch& launch) const override {
    const Matrix table = matrix(launch, Gather::kTable);
    const auto* indices = source(launch, Gather::kIndices).as<int64_t>();
    parallel_for(split_rows(result().shape[0], table.columns), [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end(); ++row) {
        if (indices[row] < 0 || indices[row] >= table.rows) {
          throw IndexError(fmt::format("Index {} is out of range for a table of {} entries. Use indices from 0 to {}.",
                                       indices[row], table.rows, table.rows - 1));
        }
        copy_strided(table.data + indices[row] * table.row_stride, 1,
                     (target(launch) + row * result().strides[0]).address, 1, table.columns);
      }
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Iota& op, const KernelSpec& spec) {
  return std::make_unique<IotaKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const Copy& op, const KernelSpec& spec) {
  return std::make_unique<CopyKernel>(op, spec);
}

std::unique_ptr<Kernel> prepare(const Gather& op, const KernelSpec& spec) {
  return std::make_unique<GatherKernel>(op, spec);
}

}  // namespace headrace::cpu
