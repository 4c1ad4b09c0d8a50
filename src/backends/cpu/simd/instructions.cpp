#include "backends/cpu/simd/instructions.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/instructions.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

using Mask = hn::Mask<decltype(kFloats)>;

HWY_INLINE Floats truth(Mask mask) { return hn::IfThenElseZero(mask, splat(1)); }
HWY_INLINE Mask is_zero(Floats x) { return x == splat(0); }

struct Block {
  std::array<const float*, 3> arguments;
  float* result;
  int64_t count;

  template <typename Function>
  HWY_INLINE void unary(Function function) const {
    for (int64_t i = 0; i < count; i += kLanes) store(function(load(arguments[0] + i)), result + i);
  }
  template <typename Function>
  HWY_INLINE void binary(Function function) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(function(load(arguments[0] + i), load(arguments[1] + i)), result + i);
    }
  }
  HWY_INLINE void select() const {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(hn::IfThenElse(is_zero(load(arguments[0] + i)), load(arguments[2] + i), load(arguments[1] + i)),
            result + i);
    }
  }
  // For functions that are rare, and must be right over the whole range of float32: the C library's.
  void one_by_one(float (*function)(float)) const {
    std::transform(arguments[0], arguments[0] + count, result, function);
  }
  void one_by_one(float (*function)(float, float)) const {
    std::transform(arguments[0], arguments[0] + count, arguments[1], result, function);
  }
};

void execute(const Instruction& instruction, const std::array<const float*, 3>& arguments, float* result,
             int64_t count) {
  using F = Floats;
  const Block block{arguments, result, count};
  switch (instruction.opcode) {
    case Opcode::kConstant: std::fill_n(result, padded(count), instruction.constant); return;
    case Opcode::kNeg: return block.unary([](F a) HWY_ATTR { return hn::Neg(a); });
    case Opcode::kAbs: return block.unary([](F a) HWY_ATTR { return hn::Abs(a); });
    case Opcode::kRelu: return block.unary([](F a) HWY_ATTR { return activate(Activation::kRelu, a); });
    case Opcode::kNot: return block.unary([](F a) HWY_ATTR { return truth(is_zero(a)); });
    case Opcode::kAdd: return block.binary([](F a, F b) HWY_ATTR { return a + b; });
    case Opcode::kSub: return block.binary([](F a, F b) HWY_ATTR { return a - b; });
    case Opcode::kMul: return block.binary([](F a, F b) HWY_ATTR { return a * b; });
    case Opcode::kMin:
      return block.binary([](F a, F b) HWY_ATTR { return hn::IfThenElse(hn::Or(a < b, hn::IsNaN(a)), a, b); });
    case Opcode::kMax:
      return block.binary([](F a, F b) HWY_ATTR { return hn::IfThenElse(hn::Or(a > b, hn::IsNaN(a)), a, b); });
    case Opcode::kEqual: return block.binary([](F a, F b) HWY_ATTR { return truth(a == b); });
    case Opcode::kNotEqual: return block.binary([](F a, F b) HWY_ATTR { return truth(hn::Not(a == b)); });
    case Opcode::kLess: return block.binary([](F a, F b) HWY_ATTR { return truth(a < b); });
    case Opcode::kLessEqual: return block.binary([](F a, F b) HWY_ATTR { return truth(a <= b); });
    case Opcode::kAnd:
      return block.binary([](F a, F b) HWY_ATTR { return truth(hn::Not(hn::Or(is_zero(a), is_zero(b)))); });
    case Opcode::kOr:
      return block.binary([](F a, F b) HWY_ATTR { return truth(hn::Not(hn::And(is_zero(a), is_zero(b)))); });
    case Opcode::kBitAnd:
    case Opcode::kBitOr:
    case Opcode::kBitXor:
    case Opcode::kShiftLeft:
    case Opcode::kShiftRight: return;  // Only in integer programs.
    case Opcode::kSelect: return block.select();
    case Opcode::kDiv: return block.binary([](F a, F b) HWY_ATTR { return a / b; });
    case Opcode::kPow: return block.one_by_one(powf);
    case Opcode::kExp: return block.unary([](F a) HWY_ATTR { return exp(a); });
    case Opcode::kLog: return block.one_by_one(logf);
    case Opcode::kSqrt: return block.unary([](F a) HWY_ATTR { return hn::Sqrt(a); });
    case Opcode::kRsqrt: return block.unary([](F a) HWY_ATTR { return splat(1) / hn::Sqrt(a); });
    case Opcode::kSin: return block.one_by_one(sinf);
    case Opcode::kCos: return block.one_by_one(cosf);
    case Opcode::kTanh: return block.unary([](F a) HWY_ATTR { return tanh(a); });
    case Opcode::kErf: return block.unary([](F a) HWY_ATTR { return erf(a); });
    case Opcode::kSigmoid: return block.unary([](F a) HWY_ATTR { return times_sigmoid(splat(1), a); });
    case Opcode::kSilu: return block.unary([](F a) HWY_ATTR { return times_sigmoid(a, a); });
    case Opcode::kGelu: return block.unary([](F a) HWY_ATTR { return gelu(a); });
    case Opcode::kGeluTanh: return block.unary([](F a) HWY_ATTR { return gelu_tanh(a); });
    case Opcode::kFloor: return block.unary([](F a) HWY_ATTR { return hn::Floor(a); });
    case Opcode::kCeil: return block.unary([](F a) HWY_ATTR { return hn::Ceil(a); });
    case Opcode::kRound: return block.unary([](F a) HWY_ATTR { return hn::Round(a); });
    case Opcode::kAtan: return block.one_by_one(atanf);
    case Opcode::kAtan2: return block.one_by_one(atan2f);
    case Opcode::kLeakyRelu: return block.binary([](F a, F b) HWY_ATTR { return leaky_relu(a, b); });
    case Opcode::kSoftplus: return block.one_by_one([](float a) { return std::max(a, 0.F) + log1pf(expf(-fabsf(a))); });
    case Opcode::kRoundToFloat16: return block.unary([](F a) HWY_ATTR { return widen_float16(narrow_float16(a)); });
    case Opcode::kRoundToBFloat16: return block.unary([](F a) HWY_ATTR { return widen_bfloat16(narrow_bfloat16(a)); });
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(execute);

void execute(const Instruction& instruction, const std::array<const float*, 3>& arguments, float* result,
             int64_t count) {
  HWY_DYNAMIC_DISPATCH(execute)(instruction, arguments, result, count);
}

}  // namespace headrace::cpu
#endif
