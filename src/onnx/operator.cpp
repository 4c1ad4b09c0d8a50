#include "onnx/operator.h"

#include <fmt/core.h>

namespace headrace::onnx {
namespace {

const std::map<std::string_view, const Operator*>& operators_by_name() {
  static const auto table = [] {
    using namespace operators;
    std::map<std::string_view, const Operator*> all;
    for (const auto family :
         {arithmetic, convolutions, indexing, norms, products, reductions, resizing, shapes, signals, sources}) {
      for (const Operator& op : family()) all.emplace(op.name, &op);
    }
    return all;
  }();
  return table;
}

}  // namespace

const Operator* find_operator(std::string_view name) {
  const auto found = operators_by_name().find(name);
  return found == operators_by_name().end() ? nullptr : found->second;
}

std::vector<std::string> operator_names() {
  std::vector<std::string> names;
  for (const auto& [name, op] : operators_by_name()) {
    if (!name.starts_with(kOwnPrefix)) names.emplace_back(name);
  }
  return names;
}

int64_t checked_axis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) throw ShapeError(fmt::format("There is no axis {} among {}.", axis, rank));
  return axis < 0 ? axis + rank : axis;
}

Dims checked_axes(Dims axes, int64_t rank) {
  for (int64_t i = 0; i < axes.size(); ++i) {
    axes[i] = checked_axis(axes[i], rank);
    expect(std::count(axes.begin(), axes.begin() + i, axes[i]) == 0, "An axis is named twice.");
  }
  return axes;
}

void expect(bool holds, std::string_view problem) {
  if (!holds) throw ShapeError(std::string(problem));
}

std::string Call::describe() const {
  constexpr size_t kMostShown = 8;
  const std::string_view op = node_->op->name;
  std::string text = op.starts_with(kOwnPrefix)
                         ? fmt::format("The {} layer that ends in the node", op.substr(kOwnPrefix.size()))
                         : fmt::format("The {} node", op);
  text += fmt::format(" \"{}\" failed", printable(node_->name));
  for (size_t i = 0; i < std::min(input_count(), kMostShown); ++i) {
    text += (i == 0 ? " on " : ", ") + to_string(optional(i));
  }
  return text + ". ";
}

void Call::run(const NetworkNode& node, std::vector<Tensor>& slots) {
  node_ = &node;
  slots_ = &slots;
  try {
    set(0, node.op->run(*this));
    for (const Slot slot : node.outputs) expect(slot == kNoSlot || slots[slot], "It has too many outputs.");
  } catch (const ShapeError& error) {
    throw ShapeError(describe() + error.what());
  } catch (const DeviceIndexError&) {
    throw;
  } catch (const IndexError& error) {
    throw IndexError(describe() + error.what());
  }
}

const Tensor& Call::optional(size_t index) const {
  static const Tensor none;
  const Slot slot = node_->input(index);
  return slot == kNoSlot ? none : (*slots_)[slot];
}

const Tensor& Call::in(size_t index) const {
  const Tensor& tensor = optional(index);
  if (!tensor) throw ShapeError(fmt::format("Its input {} is missing.", index));
  return tensor;
}

Dims Call::integers(size_t index) {
  const Tensor& x = in(index);
  if (is_float(x.dtype()) || x.elements() > Dims::kCapacity) {
    throw ShapeError(fmt::format("Its input {} must be at most {} integers.", index, Dims::kCapacity));
  }
  const Tensor packed = host::packed(fetch(x), DType::kInt64);
  return Dims(std::span(packed.data<const int64_t>(), x.elements()));
}

int64_t Call::integer(size_t index) {
  if (in(index).elements() != 1) throw ShapeError(fmt::format("Its input {} must be one number.", index));
  return host::integer(fetch(in(index)));
}

void Call::set(size_t output, Tensor tensor) {
  if (wants(output)) (*slots_)[node_->outputs[output]] = std::move(tensor);
}

}  // namespace headrace::onnx
