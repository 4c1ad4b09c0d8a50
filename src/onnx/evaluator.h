// The steps that ONNX ops are written in. Each is done at once on the host if its operands are there and it is small,
// and otherwise added to the device's graph. All throw ShapeError on operands that they do not accept.
#pragma once

#include "onnx/host.h"
#include "onnx/tracer.h"

namespace headrace::onnx {

class Evaluator : public Tracer {
 public:
  // The most elements of a step on the host, where they depend on the inputs' values.
  int64_t host_elements;

  Evaluator(Session* session, int64_t host_elements) : Tracer(session), host_elements(host_elements) {}

  // The tensor, once it is on the host.
  const Tensor& fetch(const Tensor& x);
  // The number in every element of x, if the host knows that there is one.
  static std::optional<double> uniform_number(const Tensor& x);

  // Axes are never negative here.
  Tensor reshape(const Tensor& x, const Dims& shape);
  Tensor permute(const Tensor& x, const Dims& order);
  Tensor move_axis(const Tensor& x, int64_t from, int64_t to);
  // The step may be negative.
  Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t length, int64_t step = 1);
  Tensor broadcast(const Tensor& x, const Dims& shape);
  Tensor concat(std::span<const Tensor> parts, int64_t axis);
  // With a tensor of one element. No amount is negative.
  Tensor pad(const Tensor& x, const Dims& before, const Dims& after, const Tensor& filler);
  // Negative indices count from the end. Throws IndexError, at the latest at the next cut.
  Tensor gather(const Tensor& x, const Tensor& indices, int64_t axis);

  Tensor cast(const Tensor& x, DType dtype);
  // The operands broadcast together.
  Tensor apply(Opcode opcode, std::initializer_list<Tensor> operands, DType result);
  // In the first operand's dtype.
  Tensor apply(Opcode opcode, const Tensor& x) { return apply(opcode, {x}, x.dtype()); }
  Tensor apply(Opcode opcode, const Tensor& a, const Tensor& b) { return apply(opcode, {a, b}, a.dtype()); }
  Tensor apply(Opcode opcode, const Tensor& a, double b) { return apply(opcode, a, Tensor::filled(a.dtype(), {}, b)); }
  Tensor compare(Opcode opcode, const Tensor& a, const Tensor& b) { return apply(opcode, {a, b}, DType::kBool); }
  Tensor select(const Tensor& condition, const Tensor& a, const Tensor& b) {
    return apply(Opcode::kSelect, {condition, a, b}, a.dtype());
  }

  // The axes, which are distinct, are kept with a size of 1.
  Tensor reduce(const Tensor& x, const Dims& axes, Reduction reduction);
  Tensor cumulative_sum(const Tensor& x, int64_t axis);
  Tensor softmax(const Tensor& x, int64_t axis);

 private:
  // Decides where a step of that many elements is done. If on the host, the operands are there afterwards.
  bool on_host(int64_t elements, std::span<const Tensor> operands, bool device_can = true);
  Tensor without_identity(Opcode opcode, std::span<const Tensor> operands, const Dims& shape);
  Tensor gather_known(const Tensor& x, const Tensor& indices, int64_t axis, const Dims& shape);
};

// An index into `size` entries, which may count from the end. Throws IndexError.
int64_t checked_index(int64_t index, int64_t size);
// int64 [count]: first, first + step, ...
Tensor counting(int64_t count, int64_t first = 0, int64_t step = 1);

}  // namespace headrace::onnx
