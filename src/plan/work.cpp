#include "plan/work.h"

#include <algorithm>

namespace headrace {
namespace {

using enum Work::Kind;

class Arithmetic {
 public:
  explicit Arithmetic(const Step& step) : step_(step), results_(step.result.layout.elements()) {}

  Work operator()(const Linear& /*op*/) const {
    return {kProduct, shape(Linear::kX)[0] * element_count(shape(Linear::kWeight))};
  }
  Work operator()(const GroupedLinear& /*op*/) const { return {kProduct, results_ * shape(GroupedLinear::kX).back()}; }
  Work operator()(const MatMul& /*op*/) const { return {kProduct, results_ * shape(MatMul::kA).back()}; }
  Work operator()(const Conv2d& op) const {
    const Shape& weight = shape(Conv2d::kWeight);
    return {kConvolution, results_ * weight[1] * (op.upsample ? 4 : weight[2] * weight[3])};
  }
  Work operator()(const Conv1d& op) const {
    const Shape& weight = shape(Conv1d::kWeight);
    return {kConvolution, results_ * weight[1] * weight[2] / (op.transposed ? op.stride : 1)};
  }
  Work operator()(const WeightGradient& op) const {
    const Shape& dy = shape(WeightGradient::kDy);
    return {op.taps == Size2d{1, 1} ? kProduct : kConvolution, results_ * dy[0] * dy[1] * dy[2]};
  }
  Work operator()(const Attention& op) const { return attention(2, op.causal); }
  Work operator()(const AttentionGradient& op) const { return attention(5, op.causal); }
  Work operator()(const auto& /*op*/) const { return {}; }

 private:
  const Shape& shape(size_t operand) const { return step_.operands[operand]->layout.shape; }
  Work attention(int64_t products, bool causal) const {
    const int64_t one_product = element_count(shape(Attention::kQuery)) * shape(Attention::kKey)[1];
    return {kAttention, products * one_product / (causal ? 2 : 1)};
  }

  const Step& step_;
  int64_t results_;
};

// A broadcast operand counts once.
int64_t bytes_of(const Layout& layout) { return std::min(layout.type().bytes(), layout.span_bytes()); }

}  // namespace

Work work_of(const Step& step) {
  Work work = std::visit(Arithmetic(step), step.op);
  work.bytes = bytes_of(step.result.layout);
  for (const auto& operand : step.operands) work.bytes += operand ? bytes_of(operand->layout) : 0;
  // Only the rows that it picks.
  if (std::holds_alternative<Gather>(step.op)) work.bytes = 2 * bytes_of(step.result.layout);
  return work;
}

}  // namespace headrace
