// The base of the CPU's kernels: an op with its layouts, and typed views of a launch's addresses.
#pragma once

#include <vector>

#include "backends/cpu/matrix.h"
#include "runtime/backend.h"

namespace headrace::cpu {

template <typename OpType>
class OpKernel : public Kernel {
 public:
  OpKernel(OpType op, const KernelSpec& spec)
      : op_(std::move(op)), operands_(spec.operands.begin(), spec.operands.end()), result_(spec.result) {}

  std::string_view name() const override { return OpType::kName; }

 protected:
  const OpType& op() const { return op_; }
  size_t operand_count() const { return operands_.size(); }
  bool has(size_t index) const { return index < operands_.size() && operands_[index].has_value(); }
  const Layout& operand(size_t index) const { return operands_[index].value(); }
  const Layout& result() const { return result_; }
  // Zero for an operand that is left out.
  int64_t stride(size_t index, size_t axis) const { return has(index) ? operand(index).strides[axis] : 0; }

  Source source(const Launch& launch, size_t index) const {
    return has(index) ? Source{launch.operands[index], operand(index).dtype} : Source{};
  }
  Target target(const Launch& launch) const { return {launch.result, result_.dtype}; }
  // Two axes of an operand, with no address.
  Matrix matrix_shape(size_t index, size_t row_axis = 0, size_t column_axis = 1) const {
    const Layout& layout = operand(index);
    return {{nullptr, layout.dtype},
            layout.shape[row_axis],
            layout.shape[column_axis],
            layout.strides[row_axis],
            layout.strides[column_axis]};
  }
  // The same in a launch, from `offset` elements on.
  Matrix matrix(const Launch& launch, size_t index, size_t row_axis = 0, size_t column_axis = 1,
                int64_t offset = 0) const {
    Matrix view = matrix_shape(index, row_axis, column_axis);
    view.data = source(launch, index) + offset;
    return view;
  }

 private:
  OpType op_;
  std::vector<std::optional<Layout>> operands_;
  Layout result_;
};

}  // namespace headrace::cpu
