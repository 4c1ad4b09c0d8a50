// Elementwise ops and reductions on the host.
#include <cmath>
#include <limits>
#include <numbers>

#include "core/error.h"
#include "onnx/host.h"

namespace headrace::onnx::host {
namespace {

// Integers wrap on overflow.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

int64_t integer_quotient(int64_t a, int64_t b) {
  if (b == 0) throw ShapeError("An integer was divided by zero.");
  return b == -1 ? static_cast<int64_t>(-static_cast<uint64_t>(a)) : a / b;
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  uint64_t square = base;
  for (uint64_t bits = exponent; bits != 0; bits >>= 1, square *= square) result *= (bits & 1) != 0 ? square : 1;
  return static_cast<int64_t>(result);
}

template <class T>
struct Loop {
  std::array<const T*, 3> operands{};
  std::array<int64_t, 3> steps{};
  T* result;
  int64_t count;

  template <class Function>
  void operator()(const Function& function) const {
    const auto [a, b, c] = operands;
    const auto [a_step, b_step, c_step] = steps;
    T* const to = result;
    for (int64_t i = 0, end = count; i < end; ++i) {
      if constexpr (std::is_invocable_v<Function, T>) {
        to[i] = static_cast<T>(function(a[i * a_step]));
      } else if constexpr (std::is_invocable_v<Function, T, T>) {
        to[i] = static_cast<T>(function(a[i * a_step], b[i * b_step]));
      } else {
        to[i] = function(a[i * a_step], b[i * b_step], c[i * c_step]);
      }
    }
  }
};

void run_float_only(Opcode opcode, const Loop<int64_t>& each) {
  if (opcode != Opcode::kDiv && opcode != Opcode::kPow) throw ShapeError("This op takes only floats.");
  each(opcode == Opcode::kDiv ? integer_quotient : integer_power);
}

template <std::floating_point T>
void run_float_only(Opcode opcode, const Loop<T>& each) {
  using enum Opcode;
  constexpr auto kTanhScale = static_cast<T>(std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  switch (opcode) {
    case kDiv: return each([](T a, T b) { return a / b; });
    case kPow: return each([](T a, T b) { return std::pow(a, b); });
    case kLeakyRelu: return each([](T a, T b) { return a < 0 ? a * b : a; });
    case kAtan2: return each([](T a, T b) { return std::atan2(a, b); });
    case kExp: return each([](T a) { return std::exp(a); });
    case kLog: return each([](T a) { return std::log(a); });
    case kSqrt: return each([](T a) { return std::sqrt(a); });
    case kSin: return each([](T a) { return std::sin(a); });
    case kCos: return each([](T a) { return std::cos(a); });
    case kTanh: return each([](T a) { return std::tanh(a); });
    case kErf: return each([](T a) { return std::erf(a); });
    case kSigmoid: return each([](T a) { return 1 / (1 + std::exp(-a)); });
    case kGelu: return each([](T a) { return a / 2 * std::erfc(-a / std::numbers::sqrt2_v<T>); });
    case kGeluTanh: return each([](T a) { return a / 2 * (1 + std::tanh(kTanhScale * (a + 0.044715 * a * a * a))); });
    case kFloor: return each([](T a) { return std::floor(a); });
    case kCeil: return each([](T a) { return std::ceil(a); });
    case kRound: return each([](T a) { return std::nearbyint(a); });
    case kAtan: return each([](T a) { return std::atan(a); });
    case kSoftplus: return each([](T a) { return std::max<T>(a, 0) + std::log1p(std::exp(-std::abs(a))); });
    default: throw InternalError("The host was given an instruction that no ONNX op uses.");
  }
}

template <class T>
void run(Opcode opcode, const Loop<T>& each) {
  using enum Opcode;
  using W = Wrapping<T>;
  switch (opcode) {
    case kNeg: return each([](W a) { return -a; });
    case kAbs: return each([](T a) { return a <= 0 ? 0 - W(a) : W(a); });
    case kRelu: return each([](T a) { return a < 0 ? 0 : a; });
    case kNot: return each([](T a) { return a == 0; });
    case kAdd: return each([](W a, W b) { return a + b; });
    case kSub: return each([](W a, W b) { return a - b; });
    case kMul: return each([](W a, W b) { return a * b; });
    case kMin: return each([](T a, T b) { return b < a || std::isnan(b) ? b : a; });
    case kMax: return each([](T a, T b) { return b > a || std::isnan(b) ? b : a; });
    case kEqual: return each([](T a, T b) { return a == b; });
    case kNotEqual: return each([](T a, T b) { return a != b; });
    case kLess: return each([](T a, T b) { return a < b; });
    case kLessEqual: return each([](T a, T b) { return a <= b; });
    case kAnd: return each([](T a, T b) { return a != 0 && b != 0; });
    case kOr: return each([](T a, T b) { return a != 0 || b != 0; });
    case kSelect: return each([](T a, T b, T c) { return a != 0 ? b : c; });
    default: return run_float_only(opcode, each);
  }
}

template <class T>
T reduce_row(const T* row, int64_t width, Reduction reduction) {
  using Sum = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  if (reduction == Reduction::kMax || reduction == Reduction::kMin) {
    T best = row[0];
    for (int64_t i = 1; i < width; ++i) {
      if ((reduction == Reduction::kMax ? row[i] > best : row[i] < best) || std::isnan(row[i])) best = row[i];
    }
    return best;
  }
  Sum total = reduction == Reduction::kProduct ? 1 : 0;
  for (int64_t i = 0; i < width; ++i) total = reduction == Reduction::kProduct ? total * row[i] : total + row[i];
  if (reduction != Reduction::kMean) return static_cast<T>(total);
  return std::is_integral_v<T> ? static_cast<T>(total) / static_cast<T>(width) : static_cast<T>(total / width);
}

template <class T>
int64_t first_maximum(const T* row, int64_t width) {
  int64_t best = 0;
  for (int64_t i = 1; i < width && !std::isnan(row[best]); ++i) {
    if (!(row[i] <= row[best])) best = i;
  }
  return best;
}

}  // namespace

Tensor apply(Opcode opcode, std::span<const Tensor> operands, const Dims& shape, DType result) {
  DType widest = result;
  bool uniform = true;
  bool from_data = false;
  for (const Tensor& operand : operands) {
    if (operand.dtype() == DType::kFloat64 || (is_float(operand.dtype()) && !is_float(widest))) {
      widest = operand.dtype();
    }
    uniform = uniform && operand.is_uniform();
    from_data = from_data || operand->from_data;
  }
  const Tensor wide = in_arithmetic_of(widest, [&]<class T>(T /*zero*/, DType dtype) {
    Tensor y = Tensor::allocate(dtype, uniform ? Dims{} : shape, from_data);
    Loop<T> loop{.result = y.data<T>(), .count = y.elements()};
    std::array<Tensor, 3> held;
    for (size_t i = 0; i < operands.size(); ++i) {
      loop.steps[i] = operands[i].is_uniform() ? 0 : 1;
      held[i] = cast(operands[i], dtype);
      if (loop.steps[i] == 1) held[i] = contiguous(held[i].broadcast(shape));
      loop.operands[i] = held[i].data<T>();
    }
    run(opcode, loop);
    return y;
  });
  const Tensor y = cast(wide, result);
  // A mask that hides nothing then costs nothing, wherever it is used.
  if (result == DType::kBool && y.elements() > 1 &&
      std::equal(y.data<bool>() + 1, y.data<bool>() + y.elements(), y.data<bool>())) {
    return y.view(shape, Dims::filled(shape.size(), 0));
  }
  return y.broadcast(shape);
}

Tensor reduce(const Tensor& x, Reduction reduction) {
  return in_arithmetic_of(x.dtype(), [&]<class T>(T /*zero*/, DType dtype) {
    const Tensor rows = packed(x, dtype);
    const bool finds = reduction == Reduction::kArgMax;
    const Tensor y = Tensor::allocate(finds ? DType::kInt64 : dtype, {x.size(0)}, x->from_data);
    for (int64_t i = 0; i < x.size(0); ++i) {
      const T* row = rows.data<T>() + i * x.size(1);
      if (finds) {
        y.data<int64_t>()[i] = first_maximum(row, x.size(1));
      } else {
        y.data<T>()[i] = reduce_row(row, x.size(1), reduction);
      }
    }
    return finds ? y : cast(y, x.dtype());
  });
}

Tensor cumulative_sum(const Tensor& x) {
  return in_arithmetic_of(x.dtype(), [&]<class T>(T /*zero*/, DType dtype) {
    const Tensor y = Tensor::allocate(dtype, x.shape(), x->from_data);
    copy(cast(x, dtype), y);
    const int64_t inner = x.size(2);
    const int64_t block = x.size(1) * inner;
    for (int64_t outer = 0; outer < x.size(0); ++outer) {
      auto* sums = y.data<Wrapping<T>>() + outer * block;
      for (int64_t i = inner; i < block; ++i) sums[i] += sums[i - inner];
    }
    return cast(y, x.dtype());
  });
}

}  // namespace headrace::onnx::host
