// The steps of loading that move weights.
#include <limits>

#include "onnx/matcher.h"
#include "onnx/prepare.h"

namespace headrace::onnx {
namespace {

bool is_linear(const NetworkNode& node) { return node.op->name == "headrace.Linear"; }

// Equal for views of the same elements: layers may share a weight.
void append_identity(const Tensor& x, std::vector<int64_t>& key) {
  key.push_back(reinterpret_cast<intptr_t>(x.data()));
  key.push_back(x.rank());
  key.insert(key.end(), x.shape().begin(), x.shape().end());
  key.insert(key.end(), x->strides.begin(), x->strides.end());
}

class Merger {
 public:
  explicit Merger(Network& network) : network_(network) {}

  // Turns each layer into a slice of one product, and returns that product's node.
  NetworkNode merge(std::vector<NetworkNode*> layers) {
    // Parts of whole vectors go first, which keeps them all aligned.
    std::stable_partition(layers.begin(), layers.end(),
                          [&](const NetworkNode* layer) { return width(*layer) % 8 == 0; });
    NetworkNode product = *layers[0];
    product.inputs = {product.inputs[0], joined(layers, 1), product.inputs[2] == kNoSlot ? kNoSlot : joined(layers, 2)};
    product.outputs = {network_.add_slot()};
    const auto constant = [&](int64_t number) { return network_.add_slot(Tensor::of({number})); };
    int64_t start = 0;
    for (NetworkNode* layer : layers) {
      const int64_t end = start + width(*layer);
      layer->op = find_operator("Slice");
      layer->inputs = {product.outputs[0], constant(start), constant(end), constant(-1)};
      layer->attributes.clear();
      start = end;
    }
    return product;
  }

 private:
  int64_t width(const NetworkNode& layer) const { return network_.constants[layer.inputs[1]].size(0); }

  Slot joined(const std::vector<NetworkNode*>& layers, size_t input) {
    std::vector<Tensor> parts;
    std::vector<int64_t> key;
    for (const NetworkNode* layer : layers) {
      append_identity(parts.emplace_back(network_.constants[layer->inputs[input]]), key);
    }
    const auto [entry, is_new] = joined_.try_emplace(key);
    if (is_new) entry->second = network_.add_slot(evaluator_.concat(parts, 0));
    return entry->second;
  }

  Network& network_;
  Evaluator evaluator_{nullptr, std::numeric_limits<int64_t>::max()};
  std::map<std::vector<int64_t>, Slot> joined_;
};

}  // namespace

void merge_linears(Network& network) {
  std::map<std::array<int64_t, 5>, std::vector<NetworkNode*>> siblings;
  for (NetworkNode& node : network.nodes) {
    if (!is_linear(node)) continue;
    const Tensor& weight = network.constants[node.inputs[1]];
    siblings[{node.inputs[0], node.inputs[2] == kNoSlot, node.integer("rank", 0), weight.size(1),
              static_cast<int64_t>(weight.dtype())}]
        .push_back(&node);
  }
  Merger merger(network);
  std::vector<NetworkNode> products;
  for (const auto& [input, layers] : siblings) {
    if (layers.size() > 1) products.push_back(merger.merge(layers));
  }
  network.nodes.insert(network.nodes.end(), products.begin(), products.end());
}

void lay_out_weights(Network& network) {
  // Grouped first, so that each original is freed as soon as its copy is made.
  std::map<std::vector<int64_t>, std::vector<Slot>> sharing;
  for (const NetworkNode& node : network.nodes) {
    if (!is_linear(node)) continue;
    std::vector<int64_t> key;
    append_identity(network.constants[node.inputs[1]], key);
    sharing[key].push_back(node.inputs[1]);
  }
  for (const auto& [key, slots] : sharing) {
    const Tensor rows = host::contiguous(network.constants[slots[0]]);
    for (const Slot slot : slots) network.constants[slot] = rows;
  }
}

}  // namespace headrace::onnx
