// Arithmetic on the calling thread, for tensors too small to be worth a kernel: sizes, indices and masks. Every operand
// is on the host, and has been checked by the caller.
#pragma once

#include "onnx/tensor.h"
#include "ops/elementwise.h"

namespace headrace::onnx {

enum class Reduction : uint8_t { kSum, kMean, kMax, kMin, kArgMax, kProduct };

namespace host {

// The two have one dtype and shape.
void copy(const Tensor& from, const Tensor& to);
Tensor contiguous(const Tensor& x);
// The result is uniform or contiguous. Floats that no integer holds become 0.
Tensor cast(const Tensor& x, DType dtype);
// Contiguous, in that dtype.
inline Tensor packed(const Tensor& x, DType dtype) { return contiguous(cast(x, dtype)); }
// The first element.
double number(const Tensor& x);
int64_t integer(const Tensor& x);

// As build::apply. kDiv and kPow also take integers. Uniform operands, and equal truth values, give a uniform result.
Tensor apply(Opcode opcode, std::span<const Tensor> operands, const Dims& shape, DType result);
// x [rows, width] -> [rows]
Tensor reduce(const Tensor& x, Reduction reduction);
// Along the middle axis of x [outer, length, inner].
Tensor cumulative_sum(const Tensor& x);

// Calls work(Number{}) with the type in which arithmetic on a dtype is done, and passes that type's dtype too.
template <class Work>
Tensor in_arithmetic_of(DType dtype, const Work& work) {
  if (dtype == DType::kFloat64) return work(double{}, DType::kFloat64);
  return is_float(dtype) ? work(float{}, DType::kFloat32) : work(int64_t{}, DType::kInt64);
}

}  // namespace host
}  // namespace headrace::onnx
