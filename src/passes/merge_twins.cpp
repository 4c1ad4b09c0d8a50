#include <unordered_map>

#include "passes/rules.h"

namespace headrace::rules {

// Equal ops on equal operands are computed once. Every block of a UNet takes the SiLU of the same time embedding.
void merge_twins(Rewriter& rewriter, const Capabilities& /*capabilities*/) {
  std::unordered_map<std::string, Value> first;
  first.reserve(rewriter.order().size());
  for (const Value value : rewriter.order()) {
    const Node& node = rewriter.visit(value);
    if (is_given(node.op)) continue;
    std::string key;
    append_key(node.op, key);
    key.append(reinterpret_cast<const char*>(node.operands.data()), node.operands.size() * sizeof(Value));
    const auto [twin, is_new] = first.try_emplace(std::move(key), value);
    if (!is_new) rewriter.replace(value, twin->second);
  }
}

}  // namespace headrace::rules
