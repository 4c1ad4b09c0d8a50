// Runs a prepared network: each node in turn, for the sizes at hand.
#pragma once

#include "onnx/size_memo.h"

namespace headrace::onnx {

class Interpreter {
 public:
  // Prepares the network, and puts its weights on the device.
  Interpreter(Network network, const ModelOptions& options);

  const Network& network() const { return network_; }
  Session& session() { return session_; }
  // Takes and returns tensors on the host, in the network's order.
  std::vector<Tensor> run(std::span<const Tensor> inputs, uint64_t seed);

 private:
  void find_last_reads();
  void find_joints();
  void upload_weights();
  void walk(Call& call);

  ModelOptions options_;
  Session session_;  // Before the network, whose constants lie in its memory.
  Network network_;
  SizeMemo sizes_;
  std::vector<Tensor> slots_;                        // Between runs, only the constants.
  std::vector<std::pair<size_t, Slot>> last_reads_;  // In order: a node, and a slot that nothing later needs.
  std::vector<bool> is_joint_;                       // For each node: a cut after it would undo no fusion.
};

}  // namespace headrace::onnx
