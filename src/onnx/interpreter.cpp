#include "onnx/interpreter.h"

#include <unordered_set>

#include "onnx/operator.h"
#include "onnx/prepare.h"

namespace headrace::onnx {
namespace {

// Short stretches let the device start while the rest is still being planned, and let equal layers share a plan.
constexpr int64_t kLeastStretchKernels = 12;
// Bounds the time and the stack that planning one graph takes.
constexpr Value kMostStretchNodes = 8192;
constexpr size_t kNodesPerPoll = 64;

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
    : options_(options),
      session_(options),
      network_(prepared(std::move(network))),
      sizes_(network_),
      slots_(network_.constants) {
  find_last_reads();
  find_joints();
  upload_weights();
}

void Interpreter::find_last_reads() {
  std::vector<bool> is_needed(network_.constants.size());
  for (const Slot slot : network_.output_slots) is_needed[slot] = true;
  for (size_t i = network_.nodes.size(); i-- > 0;) {
    const NetworkNode& node = network_.nodes[i];
    for (const std::vector<Slot>* slots : {&node.outputs, &node.inputs}) {
      for (const Slot slot : *slots) {
        if (slot == kNoSlot || is_needed[slot] || network_.constants[slot]) continue;
        is_needed[slot] = true;
        last_reads_.emplace_back(i, slot);
      }
    }
  }
  std::reverse(last_reads_.begin(), last_reads_.end());
}

// A value with several readers is stored anyway, unless it is an activation or a norm that each of them takes in. Such
// are the streams between the layers of a residual network.
void Interpreter::find_joints() {
  std::vector<int32_t> readers(network_.constants.size());
  std::vector<bool> feeds_heavy(network_.constants.size());
  for (const NetworkNode& node : network_.nodes) {
    for (const Slot slot : node.inputs) {
      if (slot == kNoSlot || node.op->name == "Shape") continue;
      ++readers[slot];
      if (node.op->kind == Operator::Kind::kHeavy) feeds_heavy[slot] = true;
    }
  }
  for (const NetworkNode& node : network_.nodes) {
    const Slot slot = node.outputs[0];
    is_joint_.push_back(slot != kNoSlot && readers[slot] > 1 && node.op->name != "LeakyRelu" &&
                        (feeds_heavy[slot] || node.op->name == "ConvTranspose"));
  }
}

void Interpreter::upload_weights() {
  std::vector<Tensor> weights;
  std::unordered_set<const Storage*> seen;
  for (const Tensor& constant : network_.constants) {
    if (!constant) continue;
    constant->is_weight = true;
    if (!seen.insert(constant->storage.get()).second) continue;
    session_.statistics.weight_bytes += constant->storage->bytes;
    if (is_float(constant.dtype()) ? constant.rank() > 0 : constant.elements() > 1) weights.push_back(constant);
  }
  session_.upload(weights);
}

void Interpreter::walk(Call& call) {
  auto last_read = last_reads_.begin();
  for (size_t i = 0; i < network_.nodes.size(); ++i) {
    if (i % kNodesPerPoll == 0) session_.poll();
    sizes_.run(i, call, slots_);
    for (; last_read != last_reads_.end() && last_read->first == i; ++last_read) slots_[last_read->second] = {};
    const bool is_due = is_joint_[i] && call.kernels() >= kLeastStretchKernels && call.is_narrow();
    if (is_due || call.graph().size() > kMostStretchNodes) call.cut();
  }
  session_.statistics.read_backs += call.waits();
}

std::vector<Tensor> Interpreter::run(std::span<const Tensor> inputs, uint64_t seed) {
  Call call(&session_, options_.host_elements);
  call.seed = seed;
  call.allow_tf32 = options_.allow_tf32;
  std::vector<Tensor> outputs;
  try {
    for (size_t i = 0; i < inputs.size(); ++i) slots_[network_.input_slots[i]] = inputs[i];
    walk(call);
    for (const Slot slot : network_.output_slots) outputs.push_back(slots_[slot]);
  } catch (...) {
    sizes_.clear();
    slots_ = network_.constants;
    throw;
  }
  sizes_.clear();
  for (const std::vector<Slot>* held : {&network_.input_slots, &network_.output_slots}) {
    for (const Slot slot : *held) slots_[slot] = network_.constants[slot];
  }
  call.read(outputs);
  session_.wait();
  ++session_.statistics.runs;
  return outputs;
}

}  // namespace headrace::onnx
