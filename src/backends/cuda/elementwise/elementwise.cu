// Runs any elementwise program in one pass, on operands of any dtypes and strides, in float32, float64 or int64.
//
// A thread takes a run of neighbouring elements, which shares the cost of decoding among them. The program's registers
// are chosen at run time, which machine registers cannot be, so all but the latest result live in shared memory
// (steps.h). Programs of a few steps stay memory-bound: each operand read once and the result written once.
#include <cuda_fp8.h>

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/elementwise/interpret.cuh"
#include "backends/cuda/elementwise/known_formulas.h"
#include "backends/cuda/elementwise/steps.h"
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

// With these, the longest program's registers fit the 99 KiB that the smallest supported GPUs give a block.
constexpr int kThreads = 128;
constexpr int kRegisterBytes = 2 * kVectorBytes;

template <class Register>
constexpr int kRunLength = kRegisterBytes / sizeof(Register);

struct Access {
  AxisValues run_strides;
  int64_t element_stride;
  DType dtype;
  bool vectors;  // A compute float in the float domain, and each whole run is contiguous and aligned.
  bool repeats;  // It is broadcast, so many threads read each element.

  constexpr Held held() const {
    if (!vectors || dtype == DType::kFloat32) return Held::kSlot;
    return dtype == DType::kFloat16 ? Held::kFloat16Slot : Held::kBFloat16Slot;
  }
};

struct Program {
  IndexSpace runs;
  int64_t row_length;
  int operand_count;
  Access operands[Elementwise::kMaxOperands], result;
  Steps steps;
  const void* operand_addresses[Elementwise::kMaxOperands];
  void* result_address;
};

// This thread's registers. Each is two vectors, interleaved with the other threads' so that no banks conflict.
template <class Register>
struct RegisterFile {
  using Values = Register[kRunLength<Register>];
  uint4* first;

  __device__ uint4& vector(int index, int half) const { return first[(2 * index + half) * kThreads]; }

  __device__ void read(int index, Values& values) const {
    const uint4 bits[] = {vector(index, 0), vector(index, 1)};
    memcpy(values, bits, sizeof bits);
  }

  __device__ void write(int index, const Values& values) const {
    uint4 bits[2];
    memcpy(bits, values, sizeof bits);
    vector(index, 0) = bits[0];
    vector(index, 1) = bits[1];
  }

  template <class T>
  __device__ Vector<T>& packed(int index) const {
    return reinterpret_cast<Vector<T>&>(vector(index, 0));
  }

  // Leaves `values` alone for Held::kPrevious.
  __device__ __forceinline__ void fetch(const Argument& argument, Values& values) const {
    if (argument.held == Held::kPrevious) return;
    if (argument.held == Held::kSlot) return read(argument.slot, values);
    if constexpr (std::is_same_v<Register, float>) {
      if (argument.held == Held::kFloat16Slot) return Vector<__half>(packed<__half>(argument.slot)).unpack(values);
      if (argument.held == Held::kBFloat16Slot)
        return Vector<__nv_bfloat16>(packed<__nv_bfloat16>(argument.slot)).unpack(values);
    }
    for (Register& value : values) value = static_cast<Register>(argument.constant);
  }
};

template <class Visitor>
__device__ __forceinline__ void visit_dtype(DType dtype, Visitor visitor) {
  switch (dtype) {
    case DType::kFloat32: return visitor(float{});
    case DType::kFloat16: return visitor(__half{});
    case DType::kBFloat16: return visitor(__nv_bfloat16{});
    case DType::kFloat64: return visitor(double{});
    case DType::kInt64: return visitor(int64_t{});
    case DType::kInt32: return visitor(int32_t{});
    case DType::kBool: return visitor(bool{});
    case DType::kUInt8: return visitor(uint8_t{});
    case DType::kInt8: return visitor(int8_t{});
    default: return;
  }
}

// 8-bit floats are only read. GPUs with no instruction for them get NVIDIA's conversion in software.
template <class Visitor>
__device__ __forceinline__ void visit_operand_dtype(DType dtype, Visitor visitor) {
  if (dtype == DType::kFloat8E4M3) return visitor(__nv_fp8_e4m3{});
  if (dtype == DType::kFloat8E5M2) return visitor(__nv_fp8_e5m2{});
  visit_dtype(dtype, visitor);
}

template <class To, class From>
__device__ __forceinline__ To convert(From value) {
  if constexpr (std::is_class_v<From> || std::is_class_v<To>) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

template <class Register, int kLanes>
__device__ __forceinline__ void load_elements(const Access& access, const void* base, int64_t offset, int count,
                                              Register (&values)[kLanes]) {
  visit_operand_dtype(access.dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(base) + offset;
    T loaded[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i, from += access.element_stride) loaded[i] = i < count ? *from : T{};
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] = convert<Register>(loaded[i]);
  });
}

template <class Register, int kLanes>
__device__ __forceinline__ void store_elements(const Access& access, void* base, int64_t offset, int count,
                                               const Register (&values)[kLanes]) {
  visit_dtype(access.dtype, [&]<class T>(T) {
    T* to = static_cast<T*>(base) + offset;
    if constexpr (std::is_same_v<Register, float> && (sizeof(T) == 2 || std::is_same_v<T, float>)) {
      if (access.vectors && count == kLanes) {
        using Part = float[kVectorLanes<T>];
#pragma unroll
        for (int i = 0; i < kLanes; i += kVectorLanes<T>)
          store_floats(to + i, reinterpret_cast<const Part&>(values[i]));
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i, to += access.element_stride) {
      if (i < count) *to = convert<T>(values[i]);
    }
  });
}

// A broadcast row goes through L1, or else every SM would queue for the few slices of L2 that hold it.
__device__ __forceinline__ void fetch_vector(const Access& access, uint32_t to, const void* from) {
  if (access.repeats) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  } else {
    copy_async(to, from);
  }
}

// Vectors are copied as they are, so that all operands are in flight at once, and widened as they are read.
template <class Register>
__device__ __forceinline__ void load_operands(const Program& program, const AxisValues& place, int count,
                                              const RegisterFile<Register>& file) {
  const bool whole = count == kRunLength<Register>;
  Register values[kRunLength<Register>];
#pragma unroll 1
  for (int i = 0; i < program.operand_count; ++i) {
    const Access& access = program.operands[i];
    const int64_t offset = program.runs.offset(place, access.run_strides);
    if (access.vectors && whole) {
      const bool wide = access.dtype == DType::kFloat32;
      const auto* from = static_cast<const std::byte*>(program.operand_addresses[i]) + offset * (wide ? 4 : 2);
      fetch_vector(access, shared_address(&file.vector(i, 0)), from);
      if (wide) fetch_vector(access, shared_address(&file.vector(i, 1)), from + kVectorBytes);
    } else {
      load_elements(access, program.operand_addresses[i], offset, count, values);
      file.write(i, values);
      if constexpr (std::is_same_v<Register, float>) {
        if (access.held() == Held::kFloat16Slot) file.template packed<__half>(i) = Vector<__half>::pack(values);
        if (access.held() == Held::kBFloat16Slot)
          file.template packed<__nv_bfloat16>(i) = Vector<__nv_bfloat16>::pack(values);
      }
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

// `values` holds the result of the step before, and then this one's.
template <class Register, int kLanes>
__device__ __forceinline__ void execute(const Step& step, const RegisterFile<Register>& file,
                                        Register (&values)[kLanes]) {
  Register second[kLanes];
  memcpy(second, values, sizeof second);
  if (step.arity > 1) file.fetch(step.arguments[1], second);
  if (step.opcode == Opcode::kSelect) {
    Register third[kLanes];
    memcpy(third, values, sizeof third);
    file.fetch(step.arguments[2], third);
    file.fetch(step.arguments[0], values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] = values[i] != 0 ? second[i] : third[i];
  } else {
    file.fetch(step.arguments[0], values);
    apply(step.opcode, values, second);
  }
  if (step.slot >= 0) file.write(step.slot, values);
}

template <class Register>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Register, double> ? 4 : 8)
    elementwise(const __grid_constant__ Program program) {
  extern __shared__ uint4 register_vectors[];
  constexpr int kLanes = kRunLength<Register>;
  const AxisValues place = program.runs.coordinates(thread_number());
  const auto count = static_cast<int>(min(program.row_length - place.values[0] * kLanes, int64_t{kLanes}));
  const RegisterFile<Register> file{register_vectors + threadIdx.x};
  begin_kernel();
  if (thread_number() >= program.runs.count()) return;

  load_operands(program, place, count, file);
  Register values[kLanes] = {};
#pragma unroll 1
  for (int i = 0; i < program.steps.count; ++i) execute(program.steps.steps[i], file, values);
  store_elements(program.result, program.result_address, program.runs.offset(place, program.result.run_strides), count,
                 values);
}

Access describe(Layout layout, Domain domain, int64_t run_length) {
  const int64_t element_stride = layout.strides.back();
  const bool repeats = layout.span_bytes() < layout.type().bytes();
  // A short run at the end of a row is moved element by element anyway.
  layout.shape.back() = run_length;
  const bool vectors = domain == Domain::kFloat && is_compute_float(layout.dtype) && word_bytes(layout) == kVectorBytes;
  layout.strides.back() *= run_length;
  return {AxisValues::from(layout.strides), element_stride, layout.dtype, vectors, repeats};
}

}  // namespace

std::unique_ptr<Kernel> prepare(const Elementwise& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  std::vector<Layout> layouts{spec.result};
  for (const std::optional<Layout>& operand : spec.operands) layouts.push_back(*operand);
  layouts = coalesce(layouts);
  if (auto kernel = try_known_formula(op, layouts)) return kernel;
  const bool floats = op.domain == Domain::kFloat;
  const int64_t run_length = floats ? kRunLength<float> : kRunLength<int64_t>;
  Shape runs = layouts[0].shape;
  runs.back() = ceil_div(runs.back(), run_length);

  Program program{.runs = IndexSpace(runs),
                  .row_length = layouts[0].shape.back(),
                  .operand_count = static_cast<int>(spec.operands.size()),
                  .result = describe(layouts[0], op.domain, run_length)};
  std::array<Held, Elementwise::kMaxOperands> held{};
  for (int i = 0; i < program.operand_count; ++i) {
    program.operands[i] = describe(layouts[i + 1], op.domain, run_length);
    held[i] = program.operands[i].held();
  }
  program.steps = compile_steps(op.program, std::span(held).first(spec.operands.size()));
  const size_t shared_bytes = program.steps.slots * kRegisterBytes * kThreads;

  const auto kernel = floats                         ? elementwise<float>
                      : op.domain == Domain::kDouble ? elementwise<double>
                                                     : elementwise<int64_t>;
  return make_kernel(program.result.vectors ? "elementwise_vectors" : "elementwise_strided", [=](const Launch& launch) {
    Program bound = program;
    std::copy(launch.operands.begin(), launch.operands.end(), bound.operand_addresses);
    bound.result_address = launch.result;
    launch_kernel(kernel, blocks_for(bound.runs.count(), kThreads), kThreads, shared_bytes, stream_of(launch.queue),
                  bound);
  });
}

}  // namespace headrace::cuda
