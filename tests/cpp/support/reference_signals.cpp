#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/noise.h"
#include "support/reference_ops.h"

namespace headrace::testing {
namespace {

std::vector<double> conv_input(const Conv1d& op, HostOperands operands) {
  const Shape& shape = operands[Conv1d::kX]->type.shape;
  std::vector<double> u = operands[Conv1d::kX]->values;
  for (int64_t i = 0; i < std::ssize(u); ++i) {
    const int64_t channel = i % shape[2];
    const auto factors = [&](int64_t row, double otherwise) {
      const int64_t sample = i / shape[2] / shape[1];
      return element_or(operands, Conv1d::kFactors, (sample * NormFactors::kRowCount + row) * shape[2] + channel,
                        otherwise);
    };
    u[i] =
        (u[i] - factors(NormFactors::kMean, 0)) * factors(NormFactors::kFactor, 1) + factors(NormFactors::kOffset, 0);
    if (operands[Conv1d::kFrequency] != nullptr) {
      const double sine = std::sin(operands[Conv1d::kFrequency]->values[channel] * u[i]);
      u[i] += operands[Conv1d::kAmplitude]->values[channel] * sine * sine;
    }
    if (u[i] < 0) u[i] *= op.negative_slope;
  }
  return u;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void run_lstm(const Lstm& op, HostOperands operands, int64_t direction, int64_t sample, HostTensor& y) {
  const auto own = operands.subspan(direction * Lstm::kOperandsPerDirection, Lstm::kOperandsPerDirection);
  const int64_t steps = y.type.shape[0] - 1;
  const int64_t batch = y.type.shape[1];
  const int64_t size = own[Lstm::kWeight]->type.shape[1];
  const auto row = [&](int64_t step) {
    return y.values.begin() + (step * batch + sample) * y.type.shape[2] + direction * size;
  };
  std::vector<double> hidden(size);
  std::vector<double> gates(4 * size);
  for (int64_t i = 0; i < size; ++i) {
    hidden[i] = element_or(own, Lstm::kHidden, sample * size + i, 0);
    row(steps)[i] = element_or(own, Lstm::kCell, sample * size + i, 0);
  }
  for (int64_t done = 0; done < steps; ++done) {
    const int64_t step = direction > 0 || op.reversed ? steps - 1 - done : done;
    for (int64_t i = 0; i < 4 * size; ++i) {
      gates[i] = own[Lstm::kGates]->values[(step * batch + sample) * 4 * size + i] + element_or(own, Lstm::kBias, i, 0);
      for (int64_t j = 0; j < size; ++j) gates[i] += own[Lstm::kWeight]->values[i * size + j] * hidden[j];
    }
    for (int64_t i = 0; i < size; ++i) {
      double& cell = row(steps)[i];
      cell = sigmoid(gates[op.forget_gate * size + i]) * cell +
             sigmoid(gates[op.input_gate * size + i]) * std::tanh(gates[op.cell_gate * size + i]);
      row(step)[i] = hidden[i] = sigmoid(gates[op.output_gate * size + i]) * std::tanh(cell);
    }
  }
}

}  // namespace

void compute(const Conv1d& op, HostOperands operands, HostTensor& y) {
  const std::vector<double> u = conv_input(op, operands);
  const Shape& x = operands[Conv1d::kX]->type.shape;
  const HostTensor& weight = *operands[Conv1d::kWeight];
  const int64_t outs = weight.type.shape[0];
  const int64_t ins = weight.type.shape[1];
  const int64_t taps = weight.type.shape[2];
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const int64_t out = i % outs;
    const int64_t position = i / outs % y.type.shape[1];
    const int64_t sample = i / outs / y.type.shape[1];
    double sum = element_or(operands, Conv1d::kBias, out, 0);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t spread = position + op.pad_before - tap * op.dilation;
      const int64_t source =
          op.transposed ? spread / op.stride : position * op.stride + tap * op.dilation - op.pad_before;
      if (source < 0 || source >= x[1] || (op.transposed && spread % op.stride != 0)) continue;
      const double* row = &u[(sample * x[1] + source) * x[2] + out / (outs / op.groups) * ins];
      for (int64_t in = 0; in < ins; ++in) sum += row[in] * weight.values[(out * ins + in) * taps + tap];
    }
    y.values[i] = op.scale * (activate(op.activation, sum) + element_or(operands, Conv1d::kResidual, i, 0) +
                              element_or(operands, Conv1d::kAddend, i, 0));
  }
}

void compute(const NormFactors& op, HostOperands operands, HostTensor& y) {
  const HostTensor& x = *operands[NormFactors::kX];
  const int64_t length = x.type.shape[1];
  const int64_t channels = x.type.shape[2];
  for (int64_t line = 0; line < x.type.shape[0] * channels; ++line) {
    const double* first = &x.values[line / channels * length * channels + line % channels];
    double mean = 0;
    double variance = 0;
    for (int64_t i = 0; i < length; ++i) mean += first[i * channels] / static_cast<double>(length);
    for (int64_t i = 0; i < length; ++i)
      variance += std::pow(first[i * channels] - mean, 2) / static_cast<double>(length);
    double* factors = &y.values[line / channels * NormFactors::kRowCount * channels + line % channels];
    factors[NormFactors::kMean * channels] = mean;
    factors[NormFactors::kFactor * channels] =
        (op.base_gain + element_or(operands, NormFactors::kGain, line, 0)) / std::sqrt(variance + op.epsilon);
    factors[NormFactors::kOffset * channels] = element_or(operands, NormFactors::kShift, line, 0);
  }
}

void compute(const Lstm& op, HostOperands operands, HostTensor& y) {
  const auto directions = static_cast<int64_t>(operands.size() / Lstm::kOperandsPerDirection);
  for (int64_t direction = 0; direction < directions; ++direction) {
    for (int64_t sample = 0; sample < y.type.shape[1]; ++sample) run_lstm(op, operands, direction, sample, y);
  }
}

void compute(const ResizeLinear& op, HostOperands operands, HostTensor& y) {
  const int64_t length = operands[0]->type.shape[1];
  const int64_t inner = y.type.shape[2];
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    // Stored, so that no compiler fuses the multiplication with what follows.
    const volatile float scaled = (static_cast<float>(i / inner % op.size) + op.centre) * op.multiplier / op.divisor;
    const double place = std::clamp(scaled - op.centre, 0.F, static_cast<float>(length - 1));
    const auto left = static_cast<int64_t>(place);
    const double* line = &operands[0]->values[i / inner / op.size * length * inner + i % inner];
    y.values[i] =
        std::lerp(line[left * inner], line[std::min(left + 1, length - 1) * inner], place - std::floor(place));
  }
}

void compute(const CumulativeSum& /*op*/, HostOperands operands, HostTensor& y) {
  const int64_t inner = y.type.shape[2];
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    y.values[i] = operands[0]->values[i] + (i / inner % y.type.shape[1] > 0 ? y.values[i - inner] : 0);
  }
}

void compute(const Noise& op, HostOperands operands, HostTensor& y) {
  for (int64_t i = 0; i < op.length; ++i) {
    const RandomWords x = philox(static_cast<int64_t>(operands[0]->values[0]), op.stream, i / 4);
    const auto uniform = [&](int64_t word) { return std::ldexp(std::array{x.a, x.b, x.c, x.d}.at(word) >> 8, -24); };
    const double angle = 2 * std::numbers::pi * uniform(i % 4 | 1);
    const double normal =
        std::sqrt(-2 * std::log(1 - uniform(i & 2))) * (i % 2 == 0 ? std::cos(angle) : std::sin(angle));
    y.values[i] = op.kind == Noise::Kind::kNormal ? normal : uniform(i % 4);
  }
}

}  // namespace headrace::testing
