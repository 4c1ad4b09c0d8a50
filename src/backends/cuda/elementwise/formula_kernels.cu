// A kernel for each Formula, in float32 and with the interpreter's roundings. One read of each operand and one write:
// bound by memory, where the interpreter would be bound by decoding its steps.
#include "backends/cuda/elementwise/known_formulas.h"
#include "backends/cuda/gradients/slopes.cuh"
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = 8;
constexpr int kRunsInThread = 2;

// The operands that are matrices.
constexpr int matrix_count(Formula formula) {
  if (formula == Formula::kCast || formula == Formula::kScaled) return 1;
  return formula == Formula::kSum || formula == Formula::kGatedGelu ? 2 : 3;
}

struct Problem {
  int64_t runs;
  Divisor row_runs;
  int64_t strides[kMostFormulaOperands], result_stride;
  const void* operands[kMostFormulaOperands];
  void* result;
};

template <class T, Formula kFormula>
__device__ __forceinline__ float evaluate(float a, float b, float c) {
  const auto round = [](float x) { return to_float(from_float<T>(x)); };
  switch (kFormula) {
    case Formula::kSum: return a + b;
    case Formula::kSumOfThree: return round(a + b) + c;
    case Formula::kScaled: return a * b;
    case Formula::kGatedGelu: return a * round(gelu(b));
    case Formula::kGatedGeluSlope: return round(a * b) * gelu_slope(c);
    default: return a;
  }
}

template <class T, Formula kFormula>
__global__ void __launch_bounds__(kThreads) known_formula(const __grid_constant__ Problem problem) {
  using Operand = std::conditional_t<kFormula == Formula::kCast, float, T>;
  constexpr int kMatrices = matrix_count(kFormula);
  const int64_t first = int64_t{blockIdx.x} * kRunsInThread * kThreads + threadIdx.x;
  int64_t rows[kRunsInThread], columns[kRunsInThread];
#pragma unroll
  for (int run = 0; run < kRunsInThread; ++run) {
    // A run past the end reads the thread's first again, or else the very first, and stores nothing.
    rows[run] = first + run * kThreads < problem.runs ? first + run * kThreads : first < problem.runs ? first : 0;
    columns[run] = problem.row_runs.divide(rows[run]) * kLanes;
  }
  begin_kernel();

  constexpr int kVectors = kLanes / kVectorLanes<Operand>;
  Vector<Operand> loaded[kRunsInThread][kMatrices][kVectors];
#pragma unroll
  for (int i = 0; i < kRunsInThread * kMatrices * kVectors; ++i) {
    const int run = i / kVectors / kMatrices, matrix = i / kVectors % kMatrices, vector = i % kVectors;
    const Operand* row = static_cast<const Operand*>(problem.operands[matrix]) + rows[run] * problem.strides[matrix];
    loaded[run][matrix][vector] = Vector<Operand>::load(row + columns[run] + vector * kVectorLanes<Operand>);
  }
  const float scale = kFormula == Formula::kScaled ? *static_cast<const float*>(problem.operands[1]) : 0;
#pragma unroll
  for (int run = 0; run < kRunsInThread; ++run) {
    float results[kLanes];
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      float x[kMostFormulaOperands][kVectorLanes<Operand>] = {};
#pragma unroll
      for (int matrix = 0; matrix < kMatrices; ++matrix) loaded[run][matrix][vector].unpack(x[matrix]);
#pragma unroll
      for (int i = 0; i < kVectorLanes<Operand>; ++i) {
        results[vector * kVectorLanes<Operand> + i] =
            evaluate<T, kFormula>(x[0][i], kMatrices > 1 ? x[1][i] : scale, x[2][i]);
      }
    }
    if (first + run * kThreads >= problem.runs) return;
    store_floats(static_cast<T*>(problem.result) + rows[run] * problem.result_stride + columns[run], results);
  }
}

template <class T>
auto kernel_of(Formula formula) {
  switch (formula) {
    case Formula::kSum: return known_formula<T, Formula::kSum>;
    case Formula::kSumOfThree: return known_formula<T, Formula::kSumOfThree>;
    case Formula::kScaled: return known_formula<T, Formula::kScaled>;
    case Formula::kGatedGelu: return known_formula<T, Formula::kGatedGelu>;
    case Formula::kGatedGeluSlope: return known_formula<T, Formula::kGatedGeluSlope>;
    default: return known_formula<T, Formula::kCast>;
  }
}

bool is_one_float32(const Layout& layout) {
  return layout.dtype == DType::kFloat32 && layout.span_bytes() == size_bytes(DType::kFloat32);
}

}  // namespace

std::unique_ptr<Kernel> try_known_formula(const Elementwise& op, std::span<const Layout> layouts) {
  const Layout& result = layouts.front();
  const std::span<const Layout> operands = layouts.subspan(1);
  std::optional<FormulaMatch> match = match_formula(op, operands.size());
  if (!match || result.rank() > 2 || !result.has_vector_rows()) return nullptr;
  auto& [formula, order] = *match;
  if (formula == Formula::kScaled) {
    if (is_one_float32(operands[order[0]])) std::swap(order[0], order[1]);
    if (!is_one_float32(operands[order[1]])) return nullptr;
  }
  Problem unbound{.runs = result.elements() / kLanes,
                  .row_runs = Divisor(result.shape.back() / kLanes),
                  .result_stride = result.strides.front()};
  for (int i = 0; i < matrix_count(formula); ++i) {
    const Layout& matrix = operands[order[i]];
    if (matrix.dtype != (formula == Formula::kCast ? DType::kFloat32 : result.dtype) || !matrix.has_vector_rows()) {
      return nullptr;
    }
    unbound.strides[i] = matrix.strides.front();
  }
  const auto kernel = dispatch_half(result.dtype, [&]<class T>(T) { return kernel_of<T>(match->formula); });
  return make_kernel("elementwise_formula", [=, sources = match->operands](const Launch& launch) {
    Problem problem = unbound;
    for (size_t i = 0; i < sources.size() && sources[i] >= 0; ++i) problem.operands[i] = launch.operands[sources[i]];
    problem.result = launch.result;
    launch_kernel(kernel, blocks_for(problem.runs, kRunsInThread * kThreads), kThreads, 0, stream_of(launch.queue),
                  problem);
  });
}

}  // namespace headrace::cuda
