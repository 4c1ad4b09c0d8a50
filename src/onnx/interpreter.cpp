#include "onnx/interpreter.h"

#include <unordered_set>

#include "onnx/operator.h"
#include "onnx/prepare.h"

namespace headrace::onnx {
namespace {

// Bounds the time and the stack that planning one graph takes.
constexpr Value kMostStretchNodes = 8192;
constexpr size_t kNodesPerPoll = 64;
// Once the last kernel's result is on the host, a few light steps there beat sending it back.
constexpr int64_t kClosingHostFactor = 32;

Network prepared(Network network) {
  schedule(network);
  for (const auto step : {fold, fuse, merge_linears}) {
    step(network);
    schedule(network);
  }
  lay_out_weights(network);
  return network;
}

}  // namespace

Interpreter::Interpreter(Network network, const ModelOptions& options)
    : options_(options), session_(options), network_(prepared(std::move(network))), last_reads_(network_.nodes.size()) {
  std::vector<bool> is_needed(network_.constants.size());
  for (const Slot slot : network_.output_slots) is_needed[slot] = true;
  for (size_t i = network_.nodes.size(); i-- > 0;) {
    const NetworkNode& node = network_.nodes[i];
    if (node.op->kind == Operator::Kind::kHeavy) heavy_end_ = std::max(heavy_end_, i + 1);
    for (const std::vector<Slot>* slots : {&node.outputs, &node.inputs}) {
      for (const Slot slot : *slots) {
        if (slot == kNoSlot || is_needed[slot]) continue;
        is_needed[slot] = true;
        last_reads_[i].push_back(slot);
      }
    }
  }
  upload_weights();
}

void Interpreter::upload_weights() {
  std::vector<Tensor> weights;
  std::unordered_set<const Storage*> seen;
  for (const Tensor& constant : network_.constants) {
    if (!constant || !seen.insert(constant->storage.get()).second) continue;
    session_.statistics.weight_bytes += constant->storage->bytes;
    if (constant->storage->bytes > size_bytes(constant.dtype())) weights.push_back(constant);
  }
  session_.upload(weights);
}

std::vector<Tensor> Interpreter::run(std::span<const Tensor> inputs, uint64_t seed) {
  std::vector<Tensor> slots = network_.constants;
  for (size_t i = 0; i < inputs.size(); ++i) slots[network_.input_slots[i]] = inputs[i];
  Call call(&session_, options_.host_elements);
  call.seed = seed;
  call.allow_tf32 = options_.allow_tf32;
  int64_t waits_before_end = 0;
  for (size_t i = 0; i < network_.nodes.size(); ++i) {
    if (i % kNodesPerPoll == 0) session_.poll();
    call.run(network_.nodes[i], slots);
    for (const Slot slot : last_reads_[i]) slots[slot] = {};
    if (i < heavy_end_) waits_before_end = call.waits();
    if (call.waits() > waits_before_end) call.host_elements = options_.host_elements * kClosingHostFactor;
    if (call.graph().size() > kMostStretchNodes) call.cut();
  }
  session_.statistics.read_backs += call.waits();
  std::vector<Tensor> outputs;
  for (const Slot slot : network_.output_slots) outputs.push_back(slots[slot]);
  slots.clear();
  call.read(outputs);
  session_.wait();
  ++session_.statistics.runs;
  return outputs;
}

}  // namespace headrace::onnx
