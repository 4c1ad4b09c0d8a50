// Collects the device's share of a run as a graph, and cuts it wherever the host needs a value.
#pragma once

#include "onnx/session.h"

namespace headrace::onnx {

// Thrown where there is no session, as when constants are folded.
struct NeedsDevice : std::exception {};

class Tracer {
 public:
  explicit Tracer(Session* session);

  Graph& graph() { return stretch_.graph; }
  // The node that shows a tensor, or kNoValue for none. It is valid until the next cut.
  Value value(const Tensor& tensor);
  // An input of the plan, so that changing it builds no new one.
  Value number(Scalar number, DType dtype);
  Tensor wrap(Value value);
  // The device must report an index out of range, which makes the host wait for this stretch.
  void note_unchecked_indices() { stretch_.indices_are_checked = false; }

  // Puts the tensors on the host, with a cut if any is still a node. Null ones are skipped.
  void read(std::span<const Tensor> tensors);
  // Queues the graph and starts another.
  void cut() { cut({}); }
  // Whether a cut now would cost the device little: few values would cross it, and no large one.
  bool is_narrow();
  // About how many kernels the graph needs.
  int64_t kernels() const { return kernels_; }
  int64_t waits() const { return waits_; }

 private:
  Value value_of_number(const Tensor& tensor);
  Value value_of_memory(const Tensor& tensor);
  void cut(std::span<const Tensor> row_major);

  Session* session_;
  Stretch stretch_;
  uint64_t stretch_id_;
  std::vector<std::weak_ptr<TensorState>> nodes_;
  std::vector<std::weak_ptr<Storage>> unsettled_;
  int64_t kernels_ = 0;
  int64_t waits_ = 0;
  Value counted_ = 0;  // The nodes that kernels_ covers.
};

}  // namespace headrace::onnx
