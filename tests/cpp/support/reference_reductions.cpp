#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/reference_ops.h"

namespace headrace::testing {
namespace {

using Row = std::span<const double>;

double sum(Row row) { return std::accumulate(row.begin(), row.end(), 0.0); }
double mean(Row row) { return sum(row) / static_cast<double>(row.size()); }

// The position of the first NaN, or else of the first maximum of sign * row.
int64_t extreme_position(Row row, double sign) {
  int64_t best = 0;
  for (int64_t i = 0; i < std::ssize(row); ++i) {
    if (std::isnan(row[i])) return i;
    if (sign * row[i] > sign * row[best]) best = i;
  }
  return best;
}

double reduce(Reduce::Kind kind, Row row) {
  switch (kind) {
    case Reduce::Kind::kSum: return sum(row);
    case Reduce::Kind::kMean: return mean(row);
    case Reduce::Kind::kMax: return row[extreme_position(row, 1)];
    case Reduce::Kind::kMin: return row[extreme_position(row, -1)];
    default: return static_cast<double>(extreme_position(row, 1));
  }
}

void normalise(std::span<double> row, bool centered, double epsilon, bool unit_length = false) {
  const double center = centered ? mean(row) : 0;
  double squares = 0;
  for (const double value : row) squares += (value - center) * (value - center);
  const double deviation = unit_length ? std::max(std::sqrt(squares), epsilon)
                                       : std::sqrt(squares / static_cast<double>(row.size()) + epsilon);
  for (double& value : row) value = (value - center) / deviation;
}

template <class Norm>
void scale_and_shift(HostOperands operands, Activation activation, HostTensor& y) {
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const int64_t channel = i % y.type.shape.back();
    const double scaled = y.values[i] * element_or(operands, Norm::kWeight, channel, 1);
    y.values[i] = activate(activation, scaled + element_or(operands, Norm::kBias, channel, 0));
  }
}

template <class Function>
void for_each_row(std::span<double> values, size_t width, Function function) {
  for (size_t first = 0; first < values.size(); first += width) function(values.subspan(first, width));
}

// With channels before positions, each group is one run of elements.
HostTensor transposed(const HostTensor& x) {
  const HostTensor* operand = &x;
  return evaluate(Permute{.order = {0, 2, 1}}, {&operand, 1});
}

// The mean and variance over all strips of one group, counted through the batch.
std::array<double, 2> merged_moments(const HostTensor& moments, int64_t group) {
  const int64_t strips = moments.type.shape[1];
  const int64_t groups = moments.type.shape[2];
  double count = 0;
  double total = 0;
  double squares = 0;
  for (int64_t strip = 0; strip < strips; ++strip) {
    const double* part =
        &moments.values[((group / groups * strips + strip) * groups + group % groups) * GroupMoments::kMomentCount];
    const double mean = part[GroupMoments::kMean];
    count += part[GroupMoments::kCount];
    total += part[GroupMoments::kCount] * mean;
    squares += part[GroupMoments::kCount] * (part[GroupMoments::kVariance] + mean * mean);
  }
  return {total / count, squares / count - total / count * total / count};
}

}  // namespace

void softmax_in_place(std::span<double> row) {
  const double largest = reduce(Reduce::Kind::kMax, row);
  for (double& value : row) value = std::exp(value - largest);
  const double total = sum(row);
  for (double& value : row) value /= total;
}

void compute(const Rotary& op, HostOperands operands, HostTensor& y) {
  HostTensor x = *operands[Rotary::kX];
  const int64_t heads = y.type.shape[2];
  const int64_t size = y.type.shape[3];
  if (op.norm_heads > 0) {
    HostTensor rows = x;
    rows.type.shape = {x.type.elements() / (op.norm_heads * size), op.norm_heads * size};
    const std::array<const HostTensor*, 3> norm_operands{&rows, operands[Rotary::kWeight], nullptr};
    x = evaluate(LayerNorm{.epsilon = op.epsilon, .centered = false}, norm_operands);
  }
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const auto entry = [&](size_t table) {
      const std::vector<double>& values = operands[table]->values;
      return values[(i / (heads * size) * size + i % size) % values.size()];
    };
    y.values[i] = x.values[i] * entry(Rotary::kOwn) + x.values[i ^ 1] * entry(Rotary::kOther);
  }
}

void compute(const Softmax& /*op*/, HostOperands operands, HostTensor& y) {
  y.values = operands[0]->values;
  for_each_row(y.values, y.type.shape[1], softmax_in_place);
}

void compute(const LayerNorm& op, HostOperands operands, HostTensor& y) {
  y.values = operands[LayerNorm::kX]->values;
  for_each_row(y.values, y.type.shape[1],
               [&](std::span<double> row) { normalise(row, op.centered, op.epsilon, op.unit_length); });
  scale_and_shift<LayerNorm>(operands, op.activation, y);
}

void compute(const GroupMoments& op, HostOperands operands, HostTensor& y) {
  HostTensor planes = transposed(*operands[0]);
  y.values.clear();
  for_each_row(planes.values, planes.type.shape[1] * planes.type.shape[2] / op.groups, [&](std::span<double> group) {
    const double center = mean(group);
    for (double& value : group) value = (value - center) * (value - center);
    y.values.insert(y.values.end(), {static_cast<double>(group.size()), center, mean(group)});
  });
}

void compute(const GroupNorm& op, HostOperands operands, HostTensor& y) {
  HostTensor planes = transposed(*operands[GroupNorm::kX]);
  int64_t index = 0;
  for_each_row(planes.values, y.type.shape[1] * y.type.shape[2] / op.groups, [&](std::span<double> group) {
    if (operands.size() <= GroupNorm::kMoments) return normalise(group, true, op.epsilon);
    const auto [center, variance] = merged_moments(*operands[GroupNorm::kMoments], index++);
    for (double& value : group) value = (value - center) / std::sqrt(variance + op.epsilon);
  });
  y = transposed(planes);
  scale_and_shift<GroupNorm>(operands, op.activation, y);
}

void compute(const Reduce& op, HostOperands operands, HostTensor& y) {
  const size_t width = operands[0]->type.shape[2];
  for (size_t i = 0; i < y.values.size(); ++i) {
    y.values[i] = reduce(op.kind, Row(operands[0]->values).subspan(i * width, width));
  }
}

void compute(const Pool2d& op, HostOperands operands, HostTensor& y) {
  const Shape& in = operands[0]->type.shape;
  const Shape& out = y.type.shape;
  const int64_t taps = op.window[0] * op.window[1];
  std::vector<double> window;
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const int64_t pixel = i / out[3];
    const int64_t image = pixel / (out[1] * out[2]);
    window.clear();
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t row = pixel / out[2] % out[1] * op.stride[0] - op.pad[0] + tap / op.window[1];
      const int64_t column = pixel % out[2] * op.stride[1] - op.pad[1] + tap % op.window[1];
      if (row < 0 || column < 0 || row >= in[1] || column >= in[2]) continue;
      window.push_back(operands[0]->values[((image * in[1] + row) * in[2] + column) * in[3] + i % out[3]]);
    }
    y.values[i] =
        op.kind == Pool2d::Kind::kMax ? reduce(Reduce::Kind::kMax, window) : sum(window) / static_cast<double>(taps);
  }
}

}  // namespace headrace::testing
