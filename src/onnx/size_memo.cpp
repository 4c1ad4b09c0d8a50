#include "onnx/size_memo.h"

#include "onnx/prepare.h"

namespace headrace::onnx {

size_t SizeMemo::Hash::operator()(const Dims& key) const {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  uint64_t hash = 0;
  for (const int64_t item : key) hash = (hash ^ (hash >> 29) ^ static_cast<uint64_t>(item)) * kGoldenRatio;
  return hash;
}

SizeMemo::SizeMemo(const Network& network) : network_(network) {
  for (const Tensor& constant : network.constants) is_kept_.push_back(constant ? 1 : 0);
  std::vector<uint8_t> is_known = is_kept_;
  std::unordered_map<std::string, int32_t> kind_by_signature;
  for (const NetworkNode& node : network.nodes) {
    const bool reads_sizes = node.op->name == "Shape" || std::ranges::all_of(node.inputs, [&](Slot slot) {
                               return slot == kNoSlot || is_known[slot];
                             });
    kinds_.push_back(kNoKind);
    if (!reads_sizes || node.op->kind != Operator::Kind::kLight || node.outputs.size() != 1 ||
        node.input(0) == kNoSlot || std::ssize(node.inputs) >= Dims::kCapacity) {
      continue;
    }
    is_known[node.outputs[0]] = 1;
    kinds_.back() = kind_by_signature.try_emplace(signature_of(node), kind_by_signature.size()).first->second;
  }
}

void SizeMemo::run(size_t index, Call& call, std::vector<Tensor>& slots) {
  const NetworkNode& node = network_.nodes[index];
  if (kinds_[index] == kNoKind) return call.run(node, slots);
  const Slot output = node.outputs[0];
  is_kept_[output] = 0;
  Dims key{kinds_[index]};
  if (node.op->name == "Shape") {
    key.append(slots[node.inputs[0]].shape());
  } else {
    for (const Slot slot : node.inputs) {
      if (slot != kNoSlot && is_kept_[slot] == 0) return call.run(node, slots);
      key.push_back(slot == kNoSlot ? 0 : reinterpret_cast<intptr_t>(slots[slot].operator->()));
    }
  }
  if (const auto found = results_.find(key); found != results_.end()) {
    slots[output] = found->second;
  } else {
    call.run(node, slots);
    if (!slots[output].on_host()) return;
    results_.emplace(key, slots[output]);
  }
  is_kept_[output] = 1;
}

}  // namespace headrace::onnx
