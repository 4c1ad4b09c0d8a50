#include <algorithm>
#include <limits>

#include "ops/product_sum.h"
#include "support/reference_ops.h"

namespace headrace::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Independent sums keep the multipliers busy, which is what lets tests use real sizes.
double dot(const double* a, const double* b, int64_t length) {
  std::array<double, 8> sums{};
  int64_t i = 0;
  for (; i + 8 <= length; i += 8) {
#pragma GCC unroll 8
    for (int lane = 0; lane < 8; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  double total = 0;
  for (; i < length; ++i) total += a[i] * b[i];
  for (const double sum : sums) total += sum;
  return total;
}

HostTensor permute(const HostTensor* x, Axes order) { return evaluate(Permute{.order = std::move(order)}, {&x, 1}); }

// What one output pixel of one group reads, as [taps_h, taps_w, in / groups], with zeros for padding.
void read_patch(const Conv2d& op, const HostTensor& x, const Shape& weight, const std::array<int64_t, 3>& pixel,
                int64_t group, std::vector<double>& patch) {
  const Shape& shape = x.type.shape;
  const int64_t scale = op.upsample ? 2 : 1;
  const int64_t channels = weight[1];
  const int64_t height = weight[2] / op.frame_taps;
  for (int64_t tap = 0; tap < weight[2] * weight[3]; ++tap) {
    const int64_t image = pixel[0] + tap / weight[3] / height;
    const int64_t row = pixel[1] * op.stride[0] - op.pad_before[0] + tap / weight[3] % height * op.dilation[0];
    const int64_t column = pixel[2] * op.stride[1] - op.pad_before[1] + tap % weight[3] * op.dilation[1];
    double* to = &patch[tap * channels];
    if (row < 0 || column < 0 || row >= shape[1] * scale || column >= shape[2] * scale) {
      std::fill_n(to, channels, 0);
    } else {
      const int64_t source = (image * shape[1] + row / scale) * shape[2] + column / scale;
      std::copy_n(&x.values[source * shape[3] + group * channels], channels, to);
    }
  }
}

// What the mask adds to a score. `row` counts through [batch, heads, queries].
double mask_term(HostOperands operands, int64_t row, int64_t keys, int64_t key) {
  if (operands.size() <= Attention::kMask || operands[Attention::kMask] == nullptr) return 0;
  const HostTensor& mask = *operands[Attention::kMask];
  const double value = mask.values[row * keys + key];
  if (mask.type.dtype != DType::kBool) return value;
  return value != 0 ? 0 : -kInfinity;
}

}  // namespace

void compute(const Linear& op, HostOperands operands, HostTensor& y) {
  const HostTensor& x = *operands[Linear::kX];
  const int64_t in = x.type.shape[1];
  const int64_t out = y.type.shape[1];
  const auto affine = [&](int64_t row, int64_t column) {
    return dot(&x.values[row * in], &operands[Linear::kWeight]->values[column * in], in) +
           element_or(operands, Linear::kBias, column, 0);
  };
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const double value = affine(i / out, i % out);
    y.values[i] =
        op.gated ? value * activate(op.activation, affine(i / out, out + i % out)) : activate(op.activation, value);
    if (operands.size() > Linear::kScale) y.values[i] *= operands[Linear::kScale]->values[i % out];
    y.values[i] += element_or(operands, Linear::kResidual, i, 0);
  }
}

void compute(const GroupedLinear& /*op*/, HostOperands operands, HostTensor& y) {
  const HostTensor& x = *operands[GroupedLinear::kX];
  const int64_t in = x.type.shape[1];
  auto to = y.values.begin();
  for (int64_t row = 0; row < x.type.shape[0]; ++row) {
    for (size_t part = 0; part < GroupedLinear::parts(operands.size()); ++part) {
      const HostTensor& weight = *operands[GroupedLinear::weight(part)];
      for (int64_t column = 0; column < weight.type.shape[0]; ++column) {
        *to++ = dot(&x.values[row * in], &weight.values[column * in], in) +
                element_or(operands, GroupedLinear::bias(part), column, 0);
      }
    }
  }
}

void compute(const MatMul& /*op*/, HostOperands operands, HostTensor& y) {
  const HostTensor& a = *operands[MatMul::kA];
  const HostTensor b = permute(operands[MatMul::kB], {0, 1, 3, 2});
  const int64_t m = a.type.shape[2];
  const int64_t k = a.type.shape[3];
  const int64_t n = y.type.shape[3];
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    y.values[i] = dot(&a.values[i / n * k], &b.values[(i / (m * n) * n + i % n) * k], k);
    if (!ProductSum::has_these(operands.size())) continue;
    const double scale = operands[ProductSum::kScale] != nullptr ? operands[ProductSum::kScale]->values[0] : 1;
    y.values[i] = operands[ProductSum::kAddend]->values[i] + scale * y.values[i];
  }
}

void compute(const Conv2d& op, HostOperands operands, HostTensor& y) {
  const Shape& weight_shape = operands[Conv2d::kWeight]->type.shape;
  const HostTensor weight = permute(operands[Conv2d::kWeight], {0, 2, 3, 1});
  const Shape& shape = y.type.shape;
  const int64_t out = shape[3];
  const int64_t group_out = out / op.groups;
  const int64_t depth = weight.type.elements() / out;
  std::vector<double> patch(depth);
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const int64_t pixel = i / out;
    const int64_t channel = i % out;
    const int64_t image = pixel / (shape[1] * shape[2]);
    if (channel % group_out == 0) {
      read_patch(op, *operands[Conv2d::kX], weight_shape, {image, pixel / shape[2] % shape[1], pixel % shape[2]},
                 channel / group_out, patch);
    }
    const double sum = dot(patch.data(), &weight.values[channel * depth], depth) +
                       element_or(operands, Conv2d::kBias, channel, 0) +
                       element_or(operands, Conv2d::kShift, image * out + channel, 0);
    y.values[i] = activate(op.activation, sum) + element_or(operands, Conv2d::kResidual, i, 0);
  }
}

void compute(const Attention& op, HostOperands operands, HostTensor& y) {
  const HostTensor query = permute(operands[Attention::kQuery], {0, 2, 1, 3});
  const HostTensor key = permute(operands[Attention::kKey], {0, 2, 1, 3});
  const HostTensor value = permute(operands[Attention::kValue], {0, 2, 3, 1});
  const int64_t queries = query.type.shape[2];
  const int64_t keys = key.type.shape[2];
  const int64_t size = key.type.shape[3];
  HostTensor result{query.type, std::vector<double>(query.values.size())};
  std::vector<double> scores;
  for (int64_t row = 0; row < query.type.elements() / size; ++row) {
    const int64_t head = row / queries;
    scores.resize(op.causal ? std::min(keys, row % queries + 1) : keys);
    for (int64_t k = 0; k < std::ssize(scores); ++k) {
      scores[k] = op.scale * dot(&query.values[row * size], &key.values[(head * keys + k) * size], size) +
                  mask_term(operands, row, keys, k);
    }
    if (std::ranges::all_of(scores, [](double score) { return score == -kInfinity; })) continue;
    softmax_in_place(scores);
    for (int64_t i = 0; i < size; ++i) {
      result.values[row * size + i] = dot(scores.data(), &value.values[(head * size + i) * keys], std::ssize(scores));
    }
  }
  y = permute(&result, {0, 2, 1, 3});
}

}  // namespace headrace::testing
