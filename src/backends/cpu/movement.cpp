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
  // `layouts` are the result's and the source's, coalesced.
  CopyKernel(const Copy& op, const KernelSpec& spec, std::vector<Layout> layouts)
      : OpKernel(op, spec), layouts_(std::move(layouts)) {}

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

// Where the source's contiguous axis is not the result's: squares small enough that both sides use whole cache lines.
class TransposeKernel final : public OpKernel<Copy> {
 public:
  // `layouts` are the result's and the source's, coalesced; the source's contiguous axis is their last but one.
  TransposeKernel(const Copy& op, const KernelSpec& spec, std::vector<Layout> layouts)
      : OpKernel(op, spec), to_(std::move(layouts[0])), from_(std::move(layouts[1])) {}

  std::string_view name() const override { return "copy_transpose"; }

  void launch(const Launch& launch) const override {
    const size_t last = to_.rank() - 1;
    const Split rows{to_.shape[last - 1], kSide};
    const Split columns{to_.shape[last], kSide};
    const int64_t strips = to_.elements() / rows.total / columns.total * rows.count();
    parallel_for(split_rows(strips, kSide * columns.total), [&](Range range) {
      for (int64_t strip = range.begin; strip < range.end(); ++strip) {
        const Range block = rows[strip % rows.count()];
        const int64_t first = (strip / rows.count() * rows.total + block.begin) * columns.total;
        const Source from = source(launch, 0) + offset_at(from_, first);
        const Target to = target(launch) + offset_at(to_, first);
        for (int64_t i = 0; i < columns.count(); ++i) {
          copy_square(from + columns[i].begin * from_.strides[last], to + columns[i].begin * to_.strides[last],
                      block.size, columns[i].size);
        }
      }
    });
  }

  static constexpr int64_t kSide = 32;

 private:
  // Through a buffer, since rows a power of two apart would evict each other from the cache.
  void copy_square(Source from, Target to, int64_t rows, int64_t columns) const {
    std::array<int64_t, kSide * kSide> storage;
    const Target buffer{storage.data(), from.dtype};
    for (int64_t column = 0; column < columns; ++column) {
      copy_strided(from + column * from_.strides.back(), 1, (buffer + column * kSide).address, 1, rows);
    }
    for (int64_t row = 0; row < rows; ++row) {
      copy_strided({(buffer + row).address, from.dtype}, kSide, (to + row * to_.strides[to_.rank() - 2]).address,
                   to_.strides.back(), columns);
    }
  }

  static int64_t offset_at(const Layout& layout, int64_t element) {
    int64_t found = 0;
    for_each_run(layout, {element, 1}, [&](int64_t offset, Range /*run*/) { found = offset; });
    return found;
  }

  Layout to_, from_;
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
  std::vector<Layout> layouts = coalesce(std::array{spec.result, spec.operands[0].value()});
  const Layout& from = layouts[1];
  if (from.rank() > 1 && from.strides[from.rank() - 2] == 1 && from.strides.back() > 1 &&
      from.shape.back() > TransposeKernel::kSide) {
    return std::make_unique<TransposeKernel>(op, spec, std::move(layouts));
  }
  return std::make_unique<CopyKernel>(op, spec, std::move(layouts));
}

std::unique_ptr<Kernel> prepare(const Gather& op, const KernelSpec& spec) {
  return std::make_unique<GatherKernel>(op, spec);
}

}  // namespace headrace::cpu
