#include "support/op_test.h"

namespace headrace::testing {
namespace {

using enum Opcode;

Elementwise program(TensorType result, std::vector<Instruction> instructions, Domain domain = Domain::kFloat) {
  return {.result = std::move(result), .domain = domain, .program = std::move(instructions)};
}

// One instruction on the first operands, in order.
Elementwise single(Opcode opcode, TensorType result, Domain domain = Domain::kFloat) {
  return program(
      std::move(result),
      {{opcode, {0, static_cast<uint8_t>(arity(opcode) > 1), static_cast<uint8_t>(arity(opcode) > 2 ? 2 : 0)}}},
      domain);
}

class ElementwiseTest : public OpTest {
 protected:
  // Every pair of the values, as two tensors.
  static Operands pairs(const std::vector<double>& values) {
    const Shape shape{std::ssize(values), std::ssize(values)};
    return {broadcast(make_tensor({dtype(), {shape[0], 1}}, values), shape).tensor,
            broadcast(make_tensor({dtype(), {shape[0]}}, values), shape).tensor};
  }
};
HEADRACE_TEST_EVERY_FLOAT(ElementwiseTest);

TEST_P(ElementwiseTest, UnaryFunctions) {
  const TensorType type{dtype(), {5, 104}};
  for (const Opcode opcode : {kExp, kSin, kCos, kTanh, kErf, kSigmoid, kSilu, kGelu, kGeluTanh, kAtan, kSoftplus}) {
    check(single(opcode, type), {normal(type.shape, 0, 2)});
  }
  for (const Opcode opcode : {kLog, kSqrt, kRsqrt})
    check(single(opcode, type), {uniform(dtype(), type.shape, 0.01, 50)});
  for (const Opcode opcode : {kNeg, kAbs, kRelu, kFloor, kCeil, kRound, kRoundToFloat16, kRoundToBFloat16}) {
    check_kernel(single(opcode, type), {normal(type.shape, 0, 5)}, kExact);
  }
}

TEST_P(ElementwiseTest, Arithmetic) {
  const TensorType type{dtype(), {5, 104}};
  for (const Opcode opcode : {kAdd, kSub, kMul, kDiv, kAtan2, kLeakyRelu})
    check(single(opcode, type), {normal(type.shape), normal(type.shape, 5)});
  check(single(kPow, type), {uniform(dtype(), type.shape, 0.1, 4), normal(type.shape)});
}

TEST_P(ElementwiseTest, PowersOfZeroAndOfNegativeNumbers) {
  check(single(kPow, {dtype(), {7, 7}}), pairs({-3, -2, 0, 0.5, 1, 2, 3}));
}

TEST_P(ElementwiseTest, HalvesRoundToEvenAndAnglesKeepTheSignOfZero) {
  check(single(kRound, {dtype(), {6}}), {make_tensor({dtype(), {6}}, {-2.5, -0.5, 0.5, 1.5, 2.5, 3.5})}, kExact);
  check(single(kAtan2, {dtype(), {6, 6}}), pairs({-kInf, -1, -0.0, 0, 1, kInf}));
}

TEST_P(ElementwiseTest, ComparisonsAndLogicWithNanAndInfinities) {
  const Operands operands = pairs({kNan, -kInf, -2, -0.0, 0, 0.5, 2, kInf});
  for (const Opcode opcode : {kEqual, kNotEqual, kLess, kLessEqual, kAnd, kOr}) {
    check(single(opcode, {DType::kBool, {8, 8}}), operands);
  }
  for (const Opcode opcode : {kMin, kMax}) check(single(opcode, {dtype(), {8, 8}}), operands, kExact);
  check(single(kNot, {DType::kBool, {8, 8}}), {operands[0]});
}

TEST_P(ElementwiseTest, FunctionsPassNanOnAndSaturate) {
  const HostTensor x = make_tensor({dtype(), {8}}, {kNan, -60'000, -200, -20, 0, 20, 200, 60'000});
  for (const Opcode opcode : {kRelu, kTanh, kErf, kSigmoid, kSilu, kGelu, kGeluTanh, kSqrt, kLog, kAtan, kSoftplus}) {
    check(single(opcode, x.type), {x});
  }
  check(single(kExp, {dtype(), {4}}), {make_tensor({dtype(), {4}}, {kNan, -kInf, 0, kInf})});
}

TEST_P(ElementwiseTest, SelectIgnoresTheOtherBranch) {
  const Shape shape{9, 40};
  const HostTensor hidden = make_tensor({dtype(), {}}, {-kInf});
  check(single(kSelect, {dtype(), shape}),
        {uniform(DType::kBool, shape, 0, 2), normal(shape), broadcast(hidden, shape)}, kExact);
}

TEST_P(ElementwiseTest, AwkwardSizes) {
  for (const Shape& shape : {Shape{}, {1}, {7}, {4099}, {3, 5, 7}, {300'008}}) {
    check(single(kAdd, {dtype(), shape}), {normal(shape, 3), normal(shape)});
  }
}

TEST_P(ElementwiseTest, Broadcasting) {
  const Shape shape{2, 5, 7, 24};
  for (const Shape& small : {Shape{}, {24}, {2, 1, 1, 24}, {5, 7, 1}, {2, 1, 7, 1}}) {
    check(single(kMul, {dtype(), shape}), {normal(shape), broadcast(normal(small), shape)});
  }
}

TEST_P(ElementwiseTest, OperandsAndResultInDifferentOrders) {
  const Shape shape{2, 16, 5, 8};
  const Axes channels_last{0, 2, 3, 1};
  const Operands operands{normal(shape), in_order(normal(shape), channels_last)};
  check_kernel(single(kSub, {dtype(), shape}), operands);
  check_kernel(single(kSub, {dtype(), shape}), operands, {}, channels_last);
}

TEST_P(ElementwiseTest, LongestProgramOnTheMostOperands) {
  const Shape shape{3, 72};
  Operands operands;
  for (size_t i = 0; i < Elementwise::kMaxOperands; ++i)
    operands.emplace_back(uniform(kComputeFloats[i % 3], shape, 0.5, 1.5));
  // Each early register is read again late, so all of them are live at once.
  std::vector<Instruction> instructions;
  for (uint8_t i = 0; i < 8; ++i) instructions.push_back({kMul, {i, static_cast<uint8_t>((i + 1) % 8)}});
  instructions.push_back({kAdd, {0, 8}});
  for (uint8_t i = 0; i < 7; ++i)
    instructions.push_back({kAdd, {static_cast<uint8_t>(16 + i), static_cast<uint8_t>(9 + i)}});
  check(program({dtype(), shape}, instructions), operands);
}

TEST_P(ElementwiseTest, Constants) {
  const TensorType type{dtype(), {6, 40}};
  check(program(type, {{.constant = -2.5F}}), {}, kExact);
  check(program(type, {{.constant = 1.702F}, {kMul, {0, 1}}, {kSigmoid, {2}}, {kMul, {0, 3}}}), {normal(type.shape)});
}

// Time embeddings take the sine and cosine of up to a thousand or, with SDXL's sizes, several thousand.
TEST_P(ElementwiseTest, SineAndCosineOfLargeArguments) {
  const TensorType type{dtype(), {2, 320}};
  for (const Opcode opcode : {kSin, kCos})
    check(single(opcode, type), {uniform(DType::kFloat32, type.shape, -8192, 8192)});
}

class CastTest : public OpTest {};
HEADRACE_TEST_EVERY_BACKEND(CastTest);

TEST_P(CastTest, BetweenEveryPairOfTypes) {
  const Shape shape{3, 48};
  for (const DType from : kAllDTypes) {
    for (const DType to : kAllDTypes) {
      const Domain domain = is_float(from) || is_float(to) ? Domain::kFloat : Domain::kInteger;
      HostTensor x = from == DType::kBool ? uniform(from, shape, 0, 2) : uniform(from, shape, -3000, 3000);
      check_kernel(program({to, shape}, {}, domain), {with_element(x, 5, 0)}, kExact);
    }
  }
}

TEST_P(CastTest, ToHalfRoundsTiesToEvenAndOverflowsToInfinity) {
  const HostTensor x = make_tensor({DType::kFloat32, {12}},
                                   {2049, 2051, 257, 259, 65'519, 65'520, -1e30, 0x1p-24, 0x1p-25, 3e-6, kNan, kInf});
  for (const DType to : {DType::kFloat16, DType::kBFloat16}) check(program({to, {12}}, {}), {x}, kExact);
}

TEST_P(CastTest, EveryCodeOfTheOneByteTypesIsRead) {
  for (const DType from : {DType::kUInt8, DType::kInt8, DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    std::vector<double> values;
    for (int code = 0; code < 256; ++code) {
      const auto byte = static_cast<std::byte>(code);
      values.push_back(decode(from, &byte));
    }
    for (const DType to : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      check(program({to, {256}}, {}), {make_tensor({from, {256}}, values)}, kExact);
    }
  }
}

TEST_P(CastTest, InstructionsOnBits) {
  for (const DType dtype : {DType::kUInt8, DType::kInt8, DType::kInt32}) {
    const TensorType type{dtype, {5, 24}};
    for (const Opcode opcode : {kBitAnd, kBitOr, kBitXor, kShiftLeft, kShiftRight}) {
      check(single(opcode, type, Domain::kInteger),
            {uniform(dtype, type.shape, -128, 128), uniform(DType::kInt32, type.shape, -1, 10)}, kExact);
    }
  }
}

// In float32 these angles would be off by whole turns.
TEST_P(CastTest, Float64ProgramsKeepTheirPrecision) {
  const TensorType type{DType::kFloat32, {5, 24}};
  const HostTensor x = uniform(DType::kFloat64, type.shape, 1e4, 2e4);
  for (const Opcode opcode : {kSin, kCos}) {
    check(program(type, {{kMul, {0, 0}}, {opcode, {1}}}, Domain::kDouble), {x});
  }
}

TEST_P(CastTest, IntegerProgramsAreExactBeyondFloat32) {
  const TensorType type{DType::kInt64, {5, 24}};
  const Operands operands{uniform(DType::kInt64, type.shape, 0x1p40, 0x1p40 + 4),
                          uniform(DType::kInt64, type.shape, 0x1p40, 0x1p40 + 4)};
  for (const Opcode opcode : {kAdd, kSub, kMin, kMax, kEqual, kNotEqual, kLess, kLessEqual}) {
    check(single(opcode, type, Domain::kInteger), operands);
  }
  const HostTensor small = uniform(DType::kInt32, type.shape, -2, 3);
  for (const Opcode opcode : {kNeg, kAbs, kRelu, kNot}) check(single(opcode, type, Domain::kInteger), {small});
  for (const Opcode opcode : {kMul, kAnd, kOr}) check(single(opcode, type, Domain::kInteger), {small, operands[0]});
  check(program(type, {{.constant = 7}, {kSelect, {0, 1, 2}}}, Domain::kInteger), {small, operands[0]});
}

}  // namespace
}  // namespace headrace::testing
