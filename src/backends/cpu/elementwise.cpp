// Runs an elementwise program one instruction at a time on blocks that stay in the L1 cache, so a whole chain costs one
// pass over memory. Any strides and dtypes; float32, float64 or int64 registers. Memory-bound if short.
#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/simd/instructions.h"
#include "backends/cpu/strided.h"
#include "backends/scalar_instructions.h"

namespace headrace::cpu {
namespace {

constexpr int64_t kBlockElements = 512;
constexpr size_t kRegisters = Elementwise::kMaxOperands + Elementwise::kMaxInstructions;

using cpu::execute;  // The one on float32, which the one on other numbers would hide.

// For comparisons and logic.
template <typename Number>
bool holds(Opcode opcode, Number a, Number b) {
  switch (opcode) {
    case Opcode::kNot: return a == 0;
    case Opcode::kEqual: return a == b;
    case Opcode::kNotEqual: return a != b;
    case Opcode::kLess: return a < b;
    case Opcode::kLessEqual: return a <= b;
    case Opcode::kAnd: return a != 0 && b != 0;
    default: return a != 0 || b != 0;
  }
}

int64_t evaluate(const Instruction& instruction, int64_t a, int64_t b, int64_t c) {
  // Unsigned arithmetic wraps on overflow, as PyTorch's does.
  const auto unsigned_a = static_cast<uint64_t>(a);
  const auto unsigned_b = static_cast<uint64_t>(b);
  switch (instruction.opcode) {
    case Opcode::kConstant: return static_cast<int64_t>(instruction.constant);
    case Opcode::kNeg: return static_cast<int64_t>(-unsigned_a);
    case Opcode::kAbs: return a < 0 ? static_cast<int64_t>(-unsigned_a) : a;
    case Opcode::kRelu: return std::max<int64_t>(a, 0);
    case Opcode::kAdd: return static_cast<int64_t>(unsigned_a + unsigned_b);
    case Opcode::kSub: return static_cast<int64_t>(unsigned_a - unsigned_b);
    case Opcode::kMul: return static_cast<int64_t>(unsigned_a * unsigned_b);
    case Opcode::kMin: return std::min(a, b);
    case Opcode::kMax: return std::max(a, b);
    case Opcode::kSelect: return a != 0 ? b : c;
    default:
      return is_integer_only(instruction.opcode) ? apply_to_bits(instruction.opcode, a, b)
                                                 : holds(instruction.opcode, a, b);
  }
}

double evaluate(const Instruction& instruction, double a, double b, double c) {
  switch (instruction.opcode) {
    case Opcode::kConstant: return instruction.constant;
    case Opcode::kNeg: return -a;
    case Opcode::kAbs: return std::abs(a);
    case Opcode::kRelu: return a < 0 ? 0 : a;
    case Opcode::kAdd: return a + b;
    case Opcode::kSub: return a - b;
    case Opcode::kMul: return a * b;
    case Opcode::kMin: return a < b || std::isnan(a) ? a : b;
    case Opcode::kMax: return a > b || std::isnan(a) ? a : b;
    case Opcode::kSelect: return a != 0 ? b : c;
    default:
      return is_float_only(instruction.opcode) ? apply_to_doubles(instruction.opcode, a, b)
                                               : holds(instruction.opcode, a, b);
  }
}

template <typename Number>
void execute(const Instruction& instruction, const std::array<const Number*, 3>& arguments, Number* result,
             int64_t count) {
  const auto read = [&](int argument, int64_t i) { return arguments[argument] ? arguments[argument][i] : 0; };
  for (int64_t i = 0; i < count; ++i) result[i] = evaluate(instruction, read(0, i), read(1, i), read(2, i));
}

template <typename Number, DType kDType>
class ElementwiseKernel final : public OpKernel<Elementwise> {
 public:
  ElementwiseKernel(const Elementwise& op, const KernelSpec& spec) : OpKernel(op, spec), layouts_{result()} {
    for (size_t i = 0; i < operand_count(); ++i) layouts_.push_back(operand(i));
    layouts_ = coalesce(layouts_);
  }

  void launch(const Launch& launch) const override {
    parallel_for(split_rows(result().elements(), 1), [&](Range elements) {
      for (int64_t begin = elements.begin; begin < elements.end(); begin += kBlockElements) {
        run_block(launch, {begin, std::min(kBlockElements, elements.end() - begin)});
      }
    });
  }

 private:
  using Register = std::array<Number, kBlockElements>;

  // Where the block lies, if it is all in one piece.
  static std::optional<int64_t> contiguous_offset(const Layout& layout, Range block) {
    std::optional<int64_t> found;
    if (layout.strides.back() != 1 || layout.shape.back() < block.size) return found;
    for_each_run(layout, block, [&](int64_t offset, Range run) {
      if (run.size == block.size) found = offset;
    });
    return found;
  }

  void run_block(const Launch& launch, Range block) const {
    alignas(64) std::array<Register, kRegisters> storage;
    alignas(64) std::array<std::byte, kBlockElements * sizeof(int64_t)> raw;
    std::array<const Number*, kRegisters> registers{};
    size_t next = 0;
    for (; next < operand_count(); ++next) {
      const Layout& layout = layouts_[next + 1];
      const std::optional<int64_t> offset = contiguous_offset(layout, block);
      if (!offset) gather_elements(layout, launch.operands[next], block, raw.data());
      const Source from = offset ? source(launch, next) + *offset : Source{raw.data(), layout.dtype};
      // Instructions read whole vectors, so only a whole block can be read where it lies.
      const bool in_place = offset && layout.dtype == kDType && block.size == kBlockElements;
      if (!in_place) cast_elements(from, {storage[next].data(), kDType}, block.size);
      registers[next] = in_place ? from.as<Number>() : storage[next].data();
    }
    for (const Instruction& instruction : op().program) {
      std::array<const Number*, 3> arguments{};
      for (int i = 0; i < arity(instruction.opcode); ++i) arguments[i] = registers[instruction.registers[i]];
      execute(instruction, arguments, storage[next].data(), block.size);
      registers[next] = storage[next].data();
      ++next;
    }
    const std::optional<int64_t> offset = contiguous_offset(layouts_[0], block);
    const Target to = offset ? target(launch) + *offset : Target{raw.data(), result().dtype};
    cast_elements({registers[next - 1], kDType}, to, block.size);
    if (!offset) scatter_elements(layouts_[0], launch.result, block, raw.data());
  }

  std::vector<Layout> layouts_;  // The result's, then the operands'.
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Elementwise& op, const KernelSpec& spec) {
  if (op.domain == Domain::kInteger) return std::make_unique<ElementwiseKernel<int64_t, DType::kInt64>>(op, spec);
  if (op.domain == Domain::kDouble) return std::make_unique<ElementwiseKernel<double, DType::kFloat64>>(op, spec);
  return std::make_unique<ElementwiseKernel<float, DType::kFloat32>>(op, spec);
}

}  // namespace headrace::cpu
