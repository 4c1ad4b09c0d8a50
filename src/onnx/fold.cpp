#include <numeric>
#include <unordered_map>

#include "onnx/operator.h"
#include "onnx/prepare.h"

namespace headrace::onnx {
namespace {

// Enough for any one weight of a speech or image model.
constexpr int64_t kMostFoldedElements = int64_t{1} << 26;
constexpr int64_t kMostComparedElements = 16;

template <class Range>
void append_list(const Range& items, std::string& key) {
  const auto bytes = std::as_bytes(std::span(items));
  key += std::to_string(bytes.size()) + ":";
  key.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

void append_tensor(const Tensor& tensor, std::string& key) {
  key += name_of(tensor.dtype());
  append_list(tensor.shape(), key);
  const Tensor packed = host::contiguous(tensor);
  append_list(std::span(packed.data(), packed.elements() * size_bytes(packed.dtype())), key);
}

// Equal exactly when two nodes compute the same.
std::string key_of(const NetworkNode& node) {
  std::string key;
  append_list(node.inputs, key);
  return key + signature_of(node);
}

class Folder {
 public:
  explicit Folder(Network& network) : network_(network), alias_(network.constants.size()) {
    std::iota(alias_.begin(), alias_.end(), 0);
  }

  void run() {
    for (Slot slot = 0; slot < std::ssize(alias_); ++slot) share_constant(slot);
    std::vector<NetworkNode> kept;
    for (NetworkNode& node : network_.nodes) {
      for (Slot& slot : node.inputs) slot = slot == kNoSlot ? slot : alias_[slot];
      if (node.op->name == "Identity" && node.input(0) != kNoSlot && node.outputs.size() == 1) {
        alias_[node.outputs[0]] = node.inputs[0];
      } else if (!compute(node) && !has_twin(node)) {
        kept.push_back(std::move(node));
      }
    }
    network_.nodes = std::move(kept);
    for (Slot& slot : network_.output_slots) slot = alias_[slot];
  }

 private:
  void share_constant(Slot slot) {
    const Tensor& constant = network_.constants[slot];
    if (!constant || constant.elements() > kMostComparedElements) return;
    std::string key;
    append_tensor(constant, key);
    alias_[slot] = constants_.try_emplace(std::move(key), slot).first->second;
  }

  bool compute(const NetworkNode& node) {
    const auto is_known = [&](Slot slot) { return slot == kNoSlot || network_.constants[slot]; };
    if (node.op->kind != Operator::Kind::kLight || !std::ranges::all_of(node.inputs, is_known)) return false;
    bool is_computed = true;
    try {
      call_.run(node, network_.constants);
    } catch (const NeedsDevice&) {
      is_computed = false;
    }
    for (const Slot slot : node.outputs) {
      if (slot == kNoSlot) continue;
      if (!is_computed) network_.constants[slot] = {};
      share_constant(slot);
    }
    return is_computed;
  }

  bool has_twin(const NetworkNode& node) {
    if (node.op->kind == Operator::Kind::kRandom) return false;
    const auto [first, is_new] = outputs_.try_emplace(key_of(node), node.outputs);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kNoSlot) alias_[node.outputs[i]] = first->second[i];
    }
    return !is_new;
  }

  Network& network_;
  Call call_{nullptr, kMostFoldedElements};
  std::vector<Slot> alias_;
  std::unordered_map<std::string, Slot> constants_;
  std::unordered_map<std::string, std::vector<Slot>> outputs_;
};

}  // namespace

std::string signature_of(const NetworkNode& node) {
  std::string key(node.op->name);
  for (const Slot slot : node.outputs) key += slot == kNoSlot ? '-' : '+';
  for (const Attribute& attribute : node.attributes) {
    append_list(attribute.name, key);
    append_list(attribute.integers, key);
    append_list(attribute.floats, key);
    for (const std::string& text : attribute.texts) append_list(text, key);
    if (attribute.tensor) append_tensor(attribute.tensor, key);
    key += ';';
  }
  return key;
}

void fold(Network& network) { Folder(network).run(); }

}  // namespace headrace::onnx
