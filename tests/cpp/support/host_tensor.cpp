#include "support/host_tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

namespace headrace::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A 16-bit IEEE format.
struct HalfFormat {
  int fraction_bits;
  int bias;

  constexpr int infinity_bits() const { return (2 * bias + 1) << fraction_bits; }
};

constexpr HalfFormat kFloat16{10, 15};
constexpr HalfFormat kBFloat16{7, 127};
constexpr int kSignBit = 0x8000;

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52); }

uint16_t to_bits(HalfFormat format, double value) {
  if (std::isnan(value)) return kSignBit - 1;
  const double magnitude = std::min(std::abs(value), power_of_two(format.bias + 1));
  const int exponent = std::max(static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023, 1 - format.bias);
  // The leading 1 of a normal number, and any carry from rounding, add to the exponent's field.
  const auto significand = static_cast<int>(std::lrint(magnitude * power_of_two(format.fraction_bits - exponent)));
  const int bits = ((exponent + format.bias - 1) << format.fraction_bits) + significand;
  return static_cast<uint16_t>(bits | (std::signbit(value) ? kSignBit : 0));
}

double from_bits(HalfFormat format, uint16_t bits) {
  const int unsigned_bits = bits & (kSignBit - 1);
  if (unsigned_bits > format.infinity_bits()) return std::numeric_limits<double>::quiet_NaN();
  const int field = std::max(unsigned_bits >> format.fraction_bits, 1);
  const int significand = unsigned_bits - ((field - 1) << format.fraction_bits);
  const double magnitude = unsigned_bits == format.infinity_bits()
                               ? kInfinity
                               : significand * power_of_two(field - format.bias - format.fraction_bits);
  return (bits & kSignBit) != 0 ? -magnitude : magnitude;
}

// Both 8-bit floats are float16 with fraction bits cut off; E4M3 also lacks the top bit of the exponent.
double from_byte(DType dtype, uint8_t byte) {
  if (dtype == DType::kFloat8E5M2) return from_bits(kFloat16, byte << 8);
  if ((byte & 0x7F) == 0x7F) return std::numeric_limits<double>::quiet_NaN();
  return 256 * from_bits(kFloat16, (byte & 0x80) << 8 | (byte & 0x7F) << 7);
}

// The first of the nearest codes.
uint8_t to_byte(DType dtype, double value) {
  uint8_t best = 0;
  for (int byte = 1; byte < 256; ++byte) {
    const double candidate = from_byte(dtype, byte);
    if (candidate == value || std::abs(candidate - value) < std::abs(from_byte(dtype, best) - value)) best = byte;
  }
  return std::isnan(value) ? 0x7F : best;
}

template <class T>
void write(T value, std::byte* to) {
  std::memcpy(to, &value, sizeof(T));
}

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class Draw>
HostTensor random_tensor(const TensorType& type, uint64_t seed, Draw draw) {
  std::mt19937_64 generator(seed);
  std::vector<double> values(type.elements());
  for (double& value : values) value = draw(generator);
  return make_tensor(type, std::move(values));
}

}  // namespace

double epsilon(DType dtype) {
  switch (dtype) {
    case DType::kFloat64: return std::numeric_limits<double>::epsilon();
    case DType::kFloat32: return std::numeric_limits<float>::epsilon();
    case DType::kFloat16: return power_of_two(-kFloat16.fraction_bits);
    case DType::kBFloat16: return power_of_two(-kBFloat16.fraction_bits);
    default: return 0;
  }
}

double round_to(DType dtype, double value) {
  std::byte bytes[sizeof(double)];
  encode(dtype, value, bytes);
  return decode(dtype, bytes);
}

void encode(DType dtype, double value, std::byte* to) {
  switch (dtype) {
    case DType::kFloat64: return write(value, to);
    case DType::kFloat32: return write(static_cast<float>(value), to);
    case DType::kFloat16: return write(to_bits(kFloat16, value), to);
    case DType::kBFloat16: return write(to_bits(kBFloat16, value), to);
    case DType::kInt64: return write(static_cast<int64_t>(value), to);
    case DType::kInt32: return write(static_cast<int32_t>(static_cast<int64_t>(value)), to);
    case DType::kBool: return write(value != 0, to);
    case DType::kUInt8:
    case DType::kInt8: return write(static_cast<uint8_t>(static_cast<int64_t>(value)), to);
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2: return write(to_byte(dtype, value), to);
  }
}

double decode(DType dtype, const std::byte* from) {
  switch (dtype) {
    case DType::kFloat64: return read<double>(from);
    case DType::kFloat32: return read<float>(from);
    case DType::kFloat16: return from_bits(kFloat16, read<uint16_t>(from));
    case DType::kBFloat16: return from_bits(kBFloat16, read<uint16_t>(from));
    case DType::kInt64: return static_cast<double>(read<int64_t>(from));
    case DType::kInt32: return read<int32_t>(from);
    case DType::kBool:
    case DType::kUInt8: return read<uint8_t>(from);
    case DType::kInt8: return read<int8_t>(from);
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2: return from_byte(dtype, read<uint8_t>(from));
  }
  return 0;
}

HostTensor make_tensor(TensorType type, std::vector<double> values) {
  for (double& value : values) value = round_to(type.dtype, value);
  return {std::move(type), std::move(values)};
}

HostTensor random_normal(const TensorType& type, uint64_t seed, double mean, double deviation) {
  return random_tensor(type, seed, std::normal_distribution<double>(mean, deviation));
}

HostTensor random_uniform(const TensorType& type, uint64_t seed, double low, double high) {
  std::uniform_real_distribution<double> uniform(low, high);
  return random_tensor(type, seed, [&](std::mt19937_64& generator) {
    const double value = uniform(generator);
    return is_float(type.dtype) ? value : std::floor(value);
  });
}

Strides broadcast_strides(const Shape& shape, size_t rank) {
  Strides strides = row_major_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), rank - shape.size(), 0);
  return strides;
}

std::vector<int64_t> element_offsets(const Shape& shape, const Strides& strides) {
  std::vector<int64_t> offsets(element_count(shape));
  int64_t filled = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    for (int64_t i = filled; i < filled * shape[axis]; ++i) offsets[i] = offsets[i - filled] + strides[axis];
    filled *= shape[axis];
  }
  return offsets;
}

double relative_l2_error(const HostTensor& actual, const HostTensor& expected) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    const double got = actual.values[i];
    const double wanted = expected.values[i];
    if (std::isfinite(got) && std::isfinite(wanted)) {
      error += (got - wanted) * (got - wanted);
      norm += wanted * wanted;
    } else if (got != wanted && !(std::isnan(got) && std::isnan(wanted))) {
      return kInfinity;
    }
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

double largest_element_error(const HostTensor& actual, const HostTensor& expected) {
  double squares = 0;
  for (const double wanted : expected.values) squares += std::isfinite(wanted) ? wanted * wanted : 0;
  const double typical = std::sqrt(squares / static_cast<double>(expected.values.size()));
  double largest = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    const double error = std::abs(actual.values[i] - expected.values[i]);
    if (std::isfinite(error) && error > 0)
      largest = std::max(largest, error / (std::abs(expected.values[i]) + typical));
  }
  return largest;
}

bool same_bits(const HostTensor& a, const HostTensor& b) {
  return a.type == b.type && std::memcmp(a.values.data(), b.values.data(), a.values.size() * sizeof(double)) == 0;
}

}  // namespace headrace::testing
