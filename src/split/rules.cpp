#include "split/rules.h"

#include <algorithm>

#include "ops/product_sum.h"

namespace headrace::split {
namespace {

constexpr int64_t kLongestPeriod = 1024;

int64_t nearest(int64_t line, float step) { return static_cast<int64_t>(static_cast<float>(line) * step); }

// After how many lines a nearest resize repeats itself. It is tried line by line, since the kernels round in float32.
std::optional<int64_t> period_of(float step, int64_t size) {
  for (int64_t period = 1; period <= std::min(size / 2, kLongestPeriod); ++period) {
    int64_t line = period;
    while (line < size && nearest(line, step) == nearest(line - period, step) + nearest(period, step)) ++line;
    if (line == size) return period;
  }
  return {};
}

// Each rule starts from a piece that reads whole operands and computes what was wanted. It narrows the reads and fits
// the op to them, or returns false if it cannot.
class Rules {
 public:
  Rules(const Graph& graph, Value value, Piece& piece)
      : graph_(graph), shape_(graph.shape(value)), reads_(piece.reads), cut_(piece.computed) {}

  template <class T>
  bool operator()(const T& /*op*/) {
    return false;
  }

  bool operator()(Reshape& op) {
    const Cut source = reshaped(cut_, shape_, operand_shape(0));
    cut_ = reshaped(source, operand_shape(0), shape_);
    reads_[0].cut = source;
    op.shape = cut_.shape_in(shape_);
    return !cut_.is_whole();
  }

  bool operator()(Permute& op) {
    reads_[0].cut = cut_.on_axis(op.order[cut_.axis]);
    return true;
  }

  bool operator()(Slice& op) {
    if (cut_.axis != op.axis) return cut_all();
    reads_[0].cut = {op.axis, 1, op.start + cut_.begin * op.step, op.start + (cut_.end - 1) * op.step + 1};
    op.start = 0;
    op.length = cut_.length();
    return cut_.repeats == 1;
  }

  bool operator()(Broadcast& op) {
    const int64_t axis = cut_.axis - (std::ssize(shape_) - std::ssize(operand_shape(0)));
    if (axis >= 0 && operand_shape(0)[axis] > 1) reads_[0].cut = cut_.on_axis(axis);
    op.shape = cut_.shape_in(shape_);
    return true;
  }

  bool operator()(Concat& op) {
    if (cut_.axis != op.axis) return cut_all();
    int64_t first = 0;
    for (Read& read : reads_) {
      const int64_t size = graph_.shape(read.value)[op.axis];
      read.cut = {op.axis, 1, std::max<int64_t>(cut_.begin - first, 0), std::min(cut_.end - first, size)};
      first += size;
    }
    std::erase_if(reads_, [](const Read& read) { return read.cut.length() <= 0; });
    return cut_.repeats == 1;
  }

  bool operator()(Elementwise& op) {
    op.result.shape = cut_.shape_in(shape_);
    return cut_all();
  }

  bool operator()(Copy& /*op*/) { return cut_all(); }
  bool operator()(Reduce& /*op*/) { return cut_all(); }
  bool operator()(GroupNorm& /*op*/) { return cut_.axis < 2 && cut({GroupNorm::kX}); }
  bool operator()(Softmax& /*op*/) { return cut_.axis == 0 && cut_all(); }
  bool operator()(LayerNorm& /*op*/) { return cut_.axis == 0 && cut({LayerNorm::kX}); }
  bool operator()(Gather& /*op*/) { return cut_.axis == 0 && cut({Gather::kIndices}); }
  bool operator()(Linear& /*op*/) { return cut_.axis == 0 && cut({Linear::kX, Linear::kResidual}); }
  bool operator()(GroupedLinear& /*op*/) { return cut_.axis == 0 && cut({GroupedLinear::kX}); }

  bool operator()(MatMul& /*op*/) {
    if (ProductSum::has_these(reads_.size())) {
      return cut_.axis >= 2 && cut({cut_.axis == 2 ? ProductSum::kA : ProductSum::kB, ProductSum::kAddend});
    }
    return cut_.axis < 2 ? cut_all() : cut({cut_.axis == 2 ? MatMul::kA : MatMul::kB});
  }

  bool operator()(Rotary& /*op*/) {
    for (const size_t table : {Rotary::kOwn, Rotary::kOther}) {
      if (cut_.axis < 2 && operand_shape(table)[cut_.axis] > 1) cut({table});
    }
    return cut_.axis < 2 && cut({Rotary::kX});
  }

  // A strip of queries attends to all the keys.
  bool operator()(Attention& op) {
    if (cut_.axis == 0) return cut_all();
    reads_[Attention::kMask].cut = cut_.on_axis(2);
    return cut_.axis == 1 && !op.causal && cut({Attention::kQuery});
  }

  // Only what lies outside x is padding, so no seams appear.
  bool operator()(Conv2d& op) {
    const Shape& x = operand_shape(Conv2d::kX);
    if (cut_.axis == 0) return op.frame_taps == 1 && cut({Conv2d::kX, Conv2d::kShift, Conv2d::kResidual});
    if (!is_spatial()) return false;
    const size_t i = cut_.axis - 1;
    const int64_t size = x[cut_.axis];
    Cut& source = reads_[Conv2d::kX].cut;
    if (op.upsample) {
      // Its padding is fixed, so it spoils the first and the last line of a strip, which are then not used.
      source = {cut_.axis, 1, std::max<int64_t>(cut_.begin - 1, 0) / 2, std::min(cut_.end / 2 + 1, size)};
      cut_ = {cut_.axis, 1, 2 * source.begin, 2 * source.end};
      return cut({Conv2d::kResidual});
    }
    const int64_t reach = (op.taps(operand_shape(Conv2d::kWeight))[i] - 1) * op.dilation[i] + 1;
    const int64_t begin = cut_.begin * op.stride[i] - op.pad_before[i];
    const int64_t end = (cut_.end - 1) * op.stride[i] - op.pad_before[i] + reach;
    source = {cut_.axis, 1, std::max<int64_t>(begin, 0), std::min(end, size)};
    op.pad_before[i] = source.begin - begin;
    op.pad_after[i] = end - source.end;
    return source.length() > 0 && cut({Conv2d::kResidual});
  }

  bool operator()(Conv1d& op) {
    if (cut_.axis == 0) return cut({Conv1d::kX, Conv1d::kFactors, Conv1d::kResidual, Conv1d::kAddend});
    if (cut_.axis != 1 || cut_.repeats != 1) return false;
    const int64_t size = operand_shape(Conv1d::kX)[1];
    const int64_t reach = (operand_shape(Conv1d::kWeight)[2] - 1) * op.dilation + 1;
    Cut& source = reads_[Conv1d::kX].cut;
    if (op.transposed) {
      // In the uncropped result. The strip of x starts early enough that cropping alone gives the piece.
      const int64_t begin = cut_.begin + op.pad_before;
      const int64_t end = cut_.end + op.pad_before;
      source = {1, 1, std::max<int64_t>(begin - reach + 1, 0) / op.stride, std::min(ceil_div(end, op.stride), size)};
      op.pad_before = begin - source.begin * op.stride;
      op.pad_after = (source.end - 1) * op.stride + reach - end;
    } else {
      const int64_t begin = cut_.begin * op.stride - op.pad_before;
      const int64_t end = (cut_.end - 1) * op.stride - op.pad_before + reach;
      source = {1, 1, std::max<int64_t>(begin, 0), std::min(end, size)};
      op.pad_before = source.begin - begin;
      op.pad_after = end - source.end;
    }
    return source.length() > 0 && cut({Conv1d::kResidual, Conv1d::kAddend});
  }

  // Its padding is the same on both sides, so windows that reach into it are computed and not used.
  bool operator()(Pool2d& op) {
    if (!is_spatial()) return (cut_.axis == 0 || cut_.axis == 3) && cut_all();
    const size_t i = cut_.axis - 1;
    const int64_t end = std::min((cut_.end - 1) * op.stride[i] - op.pad[i] + op.window[i], operand_shape(0)[1 + i]);
    cut_.begin = std::max<int64_t>(cut_.begin - ceil_div(op.pad[i], op.stride[i]), 0);
    reads_[0].cut = {cut_.axis, 1, cut_.begin * op.stride[i], end};
    cut_.end = (end + 2 * op.pad[i] - op.window[i]) / op.stride[i] + 1;
    return true;
  }

  // A strip must start where the pattern of picked lines starts again.
  bool operator()(ResizeNearest& op) {
    if (!is_spatial()) return (cut_.axis == 0 || cut_.axis == 3) && cut_all();
    const size_t i = cut_.axis - 1;
    const std::optional<int64_t> period = period_of(op.step[i], op.size[i]);
    if (!period) return false;
    const auto source = [&](int64_t line) { return std::min(nearest(line, op.step[i]), operand_shape(0)[1 + i] - 1); };
    cut_.begin -= cut_.begin % *period;
    reads_[0].cut = {cut_.axis, 1, source(cut_.begin), source(cut_.end - 1) + 1};
    op.size[i] = cut_.length();
    return true;
  }

 private:
  const Shape& operand_shape(size_t operand) const { return graph_.shape(reads_[operand].value); }
  bool is_spatial() const { return (cut_.axis == 1 || cut_.axis == 2) && cut_.repeats == 1; }

  // These operands are cut as the result is.
  bool cut(std::initializer_list<size_t> operands) {
    for (const size_t operand : operands) reads_[operand].cut = cut_;
    return true;
  }
  bool cut_all() {
    for (Read& read : reads_) read.cut = cut_;
    return true;
  }

  const Graph& graph_;
  const Shape& shape_;
  std::vector<Read>& reads_;
  Cut& cut_;
};

}  // namespace

Piece piece_of(const Graph& graph, Value value, const Cut& wanted) {
  Piece piece{graph[value].op, {}, wanted};
  for (const Value operand : graph[value].operands) piece.reads.push_back({operand, {}});
  if (wanted.is_whole() || std::visit(Rules(graph, value, piece), piece.op)) return piece;
  return piece_of(graph, value, {});
}

}  // namespace headrace::split
