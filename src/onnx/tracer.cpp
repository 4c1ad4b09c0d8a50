#include "onnx/tracer.h"

#include <atomic>
#include <cmath>
#include <utility>

#include "graph/build.h"
#include "onnx/host.h"

namespace headrace::onnx {
namespace {

uint64_t new_stretch_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

// The dense strides that the planner will most likely give a value. Keeping them across a cut saves transposing a
// channels-last tensor there and back.
Strides likely_strides(const Graph& graph, Value value, int depth = 0) {
  constexpr int kDeepest = 32;
  const Node& node = graph[value];
  const Shape& shape = node.type.shape;
  if (const auto* input = node.as<Input>()) return dense_strides(shape, memory_order(shape, input->layout.strides));
  if (writes_rows(node.op) || depth == kDeepest) return row_major_strides(shape);
  for (const Value operand : node.operands) {
    if (graph[operand].as<Broadcast>() != nullptr) continue;
    const Strides strides = likely_strides(graph, operand, depth + 1);
    if (const auto* permute = node.as<Permute>()) return permuted(strides, permute->order);
    if (node.as<Reshape>() != nullptr) {
      return reshape_strides(graph.shape(operand), strides, shape).value_or(row_major_strides(shape));
    }
    if (strides.size() == shape.size()) return dense_strides(shape, memory_order(graph.shape(operand), strides));
    break;
  }
  return row_major_strides(shape);
}

}  // namespace

Tracer::Tracer(Session* session) : session_(session), stretch_id_(new_stretch_id()) {}

Value Tracer::number(Scalar number, DType dtype) {
  if (session_ == nullptr) throw NeedsDevice();
  stretch_.numbers.push_back(number);
  return graph().add_number(dtype);
}

Value Tracer::value_of_number(const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  const double wide = host::number(tensor);
  constexpr double kLargestExactInteger = 1 << 24;
  if (!tensor->from_data && (is_float(dtype) || std::abs(wide) <= kLargestExactInteger)) {
    return build::constant(graph(), static_cast<float>(wide), {dtype, {}});
  }
  const Value given = is_float(dtype) ? number(wide, DType::kFloat32) : number(host::integer(tensor), DType::kInt64);
  return build::cast(graph(), given, dtype);
}

// Broadcast axes are left to a Broadcast node, which is what passes look for.
Value Tracer::value_of_memory(const Tensor& tensor) {
  Layout layout{tensor.dtype(), tensor.shape().vector(), tensor->strides.vector(),
                alignment_of(tensor->offset * size_bytes(tensor.dtype()))};
  int64_t dense_stride = 1;
  for (size_t axis = layout.rank(); axis-- > 0;) {
    if (layout.strides[axis] == 0) layout.shape[axis] = 1;
    if (layout.shape[axis] == 1) layout.strides[axis] = dense_stride;
    dense_stride = layout.strides[axis] * layout.shape[axis];
  }
  stretch_.inputs.push_back(tensor);
  return graph().add_input(std::move(layout), /*stable=*/true);
}

Value Tracer::value(const Tensor& tensor) {
  if (!tensor) return kNoValue;
  if (session_ == nullptr) throw NeedsDevice();
  if (tensor->stretch == stretch_id_) return tensor->value;
  if (tensor.elements() == 0) throw ShapeError("This op does not take an empty tensor.");
  // A bias of one element is better read where it lies than made by a kernel.
  const bool is_number = tensor.on_host() && tensor.is_uniform() && tensor.dtype() != DType::kFloat64 &&
                         !(tensor->is_weight && tensor.rank() > 0 && tensor.elements() == 1);
  Value value = is_number ? value_of_number(tensor) : value_of_memory(tensor);
  if (!std::ranges::equal(graph().shape(value), tensor.shape())) {
    value = build::broadcast(graph(), value, tensor.shape().vector());
  }
  tensor->stretch = stretch_id_;
  return tensor->value = value;
}

Tensor Tracer::wrap(Value value) {
  Tensor tensor(graph().dtype(value), Dims(graph().shape(value)), /*from_data=*/true);
  tensor->value = value;
  tensor->stretch = stretch_id_;
  nodes_.push_back(tensor.watch());
  for (; counted_ <= value; ++counted_) {
    const Node& node = graph()[counted_];
    kernels_ += node.operands.empty() || is_view(node.op) ? 0 : 1;
  }
  return tensor;
}

bool Tracer::is_narrow() {
  constexpr size_t kMostValues = 3;
  constexpr int64_t kMostBytes = int64_t{8} << 20;
  std::erase_if(nodes_, [](const auto& node) { return node.expired(); });
  if (nodes_.size() > kMostValues) return false;
  int64_t bytes = 0;
  for (const auto& node : nodes_) {
    const std::shared_ptr<TensorState> state = node.lock();
    bytes += state->elements * size_bytes(state->dtype);
  }
  return bytes <= kMostBytes;
}

void Tracer::cut(std::span<const Tensor> row_major) {
  for (const auto& node : nodes_) {
    const std::shared_ptr<TensorState> state = node.lock();
    if (!state) continue;
    const bool is_read = std::ranges::any_of(row_major, [&](const Tensor& x) { return x.operator->() == state.get(); });
    state->strides = is_read ? contiguous_strides(state->shape) : Dims(likely_strides(graph(), state->value));
    state->storage = std::make_shared<Storage>();
    state->storage->bytes = state->elements * size_bytes(state->dtype);
    graph().add_output(state->value, state->strides.vector());
    stretch_.outputs.push_back(state->storage);
    unsettled_.push_back(state->storage);
  }
  nodes_.clear();
  kernels_ = counted_ = 0;
  stretch_id_ = new_stretch_id();
  Stretch stretch = std::exchange(stretch_, {});
  if (!stretch.outputs.empty()) session_->run(std::move(stretch), /*is_awaited=*/!row_major.empty());
}

void Tracer::read(std::span<const Tensor> tensors) {
  const auto any = [&](const auto& holds) {
    return std::ranges::any_of(tensors, [&](const Tensor& x) { return x && holds(x); });
  };
  if (!any([](const Tensor& x) { return !x.on_host(); })) return;
  if (any([](const Tensor& x) { return !x.in_memory(); })) cut(tensors);
  if (any([](const Tensor& x) { return !x.on_host() && !x->storage->settled; })) {
    session_->wait();
    ++waits_;
    for (const auto& watched : std::exchange(unsettled_, {})) {
      if (const auto storage = watched.lock()) storage->settled = true;
    }
  }
  for (const Tensor& x : tensors) {
    if (x && !x.on_host()) session_->download(*x->storage);
  }
}

}  // namespace headrace::onnx
