// Ops that work element by element.
#include <cmath>

#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

using enum Opcode;

Tensor like(const Tensor& x, double number) { return Tensor::filled(x.dtype(), {}, number); }

const Tensor& same_dtype(Call& call, size_t index, size_t as) {
  expect(call.in(index).dtype() == call.in(as).dtype(), "Its inputs must have one dtype.");
  return call.in(index);
}

template <Opcode kOpcode>
Tensor unary(Call& call) {
  return call.apply(kOpcode, call.in(0));
}

// Of any number of inputs.
template <Opcode kOpcode>
Tensor combine(Call& call) {
  Tensor y = call.in(0);
  for (size_t i = 1; i < call.input_count(); ++i) y = call.apply(kOpcode, y, same_dtype(call, i, 0));
  return y;
}

template <Opcode kOpcode, bool kSwapped = false>
Tensor binary(Call& call) {
  const Tensor& a = call.in(0);
  const Tensor& b = same_dtype(call, 1, 0);
  const DType result = kOpcode >= kEqual && kOpcode <= kOr ? DType::kBool : a.dtype();
  return kSwapped ? call.apply(kOpcode, {b, a}, result) : call.apply(kOpcode, {a, b}, result);
}

Tensor power(Call& call) {
  const Tensor& x = call.in(0);
  const Tensor& exponent = call.in(1);
  if (const double number = Call::uniform_number(exponent).value_or(0); number == 2 || number == 3) {
    const Tensor square = call.apply(kMul, x, x);
    return call.broadcast(number == 2 ? square : call.apply(kMul, square, x),
                          broadcast_dims(x.shape(), exponent.shape()));
  }
  return call.apply(kPow, x, exponent);
}

Tensor modulo(Call& call) {
  const Tensor& a = call.fetch(call.in(0));
  const Tensor& b = call.fetch(same_dtype(call, 1, 0));
  const Dims shape = broadcast_dims(a.shape(), b.shape());
  const bool follows_dividend = call.node().integer("fmod", 0) != 0;
  return host::in_arithmetic_of(a.dtype(), [&]<class T>(T /*zero*/, DType dtype) {
    const Tensor dividends = host::packed(a.broadcast(shape), dtype);
    const Tensor divisors = host::packed(b.broadcast(shape), dtype);
    const Tensor y = Tensor::allocate(dtype, shape, a->from_data || b->from_data);
    for (int64_t i = 0; i < y.elements(); ++i) {
      const T divisor = divisors.data<T>()[i];
      T& rest = y.data<T>()[i];
      if constexpr (std::is_integral_v<T>) {
        expect(divisor != 0, "An integer was divided by zero.");
        rest = divisor == -1 ? 0 : dividends.data<T>()[i] % divisor;
      } else {
        rest = std::fmod(dividends.data<T>()[i], divisor);
      }
      if (!follows_dividend && rest != 0 && (rest < 0) != (divisor < 0)) rest += divisor;
    }
    return host::cast(y, a.dtype());
  });
}

Tensor mean(Call& call) { return call.apply(kDiv, combine<kAdd>(call), static_cast<double>(call.input_count())); }
Tensor reciprocal(Call& call) { return call.apply(kDiv, like(call.in(0), 1), call.in(0)); }
Tensor is_nan(Call& call) { return call.compare(kNotEqual, call.in(0), call.in(0)); }

Tensor where(Call& call) {
  expect(call.in(0).dtype() == DType::kBool, "The condition must be bool.");
  return call.select(call.in(0), call.in(1), same_dtype(call, 2, 1));
}

Tensor sign(Call& call) {
  const Tensor& x = call.in(0);
  const Tensor below = call.select(call.compare(kLess, x, like(x, 0)), like(x, -1), x);
  return call.select(call.compare(kLess, like(x, 0), x), like(x, 1), below);
}

Tensor clip(Call& call) {
  Tensor y = call.in(0);
  if (call.optional(1)) y = call.apply(kMax, y, same_dtype(call, 1, 0));
  if (call.optional(2)) y = call.apply(kMin, y, same_dtype(call, 2, 0));
  return y;
}

Tensor leaky_relu(Call& call) { return call.apply(kLeakyRelu, call.in(0), call.node().real("alpha", 0.01F)); }

Tensor exponential_linear(Call& call, float alpha) {
  const Tensor& x = call.in(0);
  const Tensor below = call.apply(kMul, call.apply(kSub, call.apply(kExp, x), 1), alpha);
  return call.select(call.compare(kLess, x, like(x, 0)), below, x);
}

Tensor elu(Call& call) { return exponential_linear(call, call.node().real("alpha", 1)); }

Tensor selu(Call& call) {
  return call.apply(kMul, exponential_linear(call, call.node().real("alpha", 1.67326319F)),
                    call.node().real("gamma", 1.05070102F));
}

Tensor ramp(Call& call, float slope, float offset) {
  const Tensor line = call.apply(kAdd, call.apply(kMul, call.in(0), slope), offset);
  return call.apply(kMin, call.apply(kRelu, line), 1);
}

Tensor hard_sigmoid(Call& call) { return ramp(call, call.node().real("alpha", 0.2F), call.node().real("beta", 0.5F)); }
Tensor hard_swish(Call& call) { return call.apply(kMul, call.in(0), ramp(call, 1.0F / 6, 0.5F)); }
Tensor mish(Call& call) { return call.apply(kMul, call.in(0), call.apply(kTanh, unary<kSoftplus>(call))); }
Tensor softsign(Call& call) { return call.apply(kDiv, call.in(0), call.apply(kAdd, unary<kAbs>(call), 1)); }

Tensor gelu(Call& call) {
  return call.apply(call.node().text("approximate", "none") == "tanh" ? kGeluTanh : kGelu, call.in(0));
}

// The phase of a bin, from its imaginary and real parts. Exporters spell it out so that an imaginary part of exactly 0
// gives -pi, or NaN at the origin. The rounding of an FFT hides that, but our real bins are exact, so this gives what
// the model was trained on: pi and 0.
Tensor angle(Call& call) {
  const auto unsigned_zero = [&](const Tensor& x) {
    return call.select(call.compare(kEqual, x, like(x, 0)), like(x, 0), x);
  };
  return call.apply(kAtan2, unsigned_zero(call.in(0)), unsigned_zero(call.in(1)));
}

Tensor cast(Call& call) { return call.cast(call.in(0), dtype_of_code(call.node().integer("to")).value()); }
Tensor cast_like(Call& call) { return call.cast(call.in(0), call.in(1).dtype()); }

std::string refuse_cast(const NetworkNode& node) {
  return dtype_of_code(node.integer("to")) ? "" : "to " + name_of_code(node.integer("to"));
}

Tensor identity(Call& call) { return call.in(0); }

Tensor dropout(Call& call) {
  if (call.optional(2) && call.integer(2) != 0) {
    expect(call.optional(1) && Call::uniform_number(call.fetch(call.in(1))) == 0,
           "Dropout in training mode is not supported. Export the model for inference.");
  }
  call.set(1, Tensor::filled(DType::kBool, call.in(0).shape(), 1));
  return call.in(0);
}

constexpr Operator kOperators[] = {
    {"Abs", unary<kAbs>},
    {"Add", binary<kAdd>},
    {"And", binary<kAnd>},
    {"Atan", unary<kAtan>},
    {"Cast", cast, "round_mode saturate to", Operator::Kind::kLight, refuse_cast},
    {"CastLike", cast_like, "round_mode saturate"},
    {"Ceil", unary<kCeil>},
    {"Clip", clip},
    {"Cos", unary<kCos>},
    {"Div", binary<kDiv>},
    {"Dropout", dropout, "seed"},
    {"Elu", elu, "alpha"},
    {"Equal", binary<kEqual>},
    {"Erf", unary<kErf>},
    {"Exp", unary<kExp>},
    {"Floor", unary<kFloor>},
    {"Gelu", gelu, "approximate"},
    {"Greater", binary<kLess, true>},
    {"GreaterOrEqual", binary<kLessEqual, true>},
    {"HardSigmoid", hard_sigmoid, "alpha beta"},
    {"HardSwish", hard_swish},
    {"Identity", identity},
    {"IsNaN", is_nan},
    {"LeakyRelu", leaky_relu, "alpha"},
    {"Less", binary<kLess>},
    {"LessOrEqual", binary<kLessEqual>},
    {"Log", unary<kLog>},
    {"Max", combine<kMax>},
    {"Mean", mean},
    {"Min", combine<kMin>},
    {"Mish", mish},
    {"Mod", modulo, "fmod"},
    {"Mul", binary<kMul>},
    {"Neg", unary<kNeg>},
    {"Not", unary<kNot>},
    {"Or", binary<kOr>},
    {"PRelu", binary<kLeakyRelu>},
    {"Pow", power},
    {"Reciprocal", reciprocal},
    {"Relu", unary<kRelu>},
    {"Round", unary<kRound>},
    {"Selu", selu, "alpha gamma"},
    {"Sigmoid", unary<kSigmoid>},
    {"Sign", sign},
    {"Sin", unary<kSin>},
    {"Softplus", unary<kSoftplus>},
    {"Softsign", softsign},
    {"Sqrt", unary<kSqrt>},
    {"Sub", binary<kSub>},
    {"Sum", combine<kAdd>},
    {"Tanh", unary<kTanh>},
    {"Where", where},
    {"Xor", binary<kNotEqual>},
    {"headrace.Angle", angle},
};

}  // namespace

std::span<const Operator> arithmetic() { return kOperators; }

}  // namespace headrace::onnx::operators
