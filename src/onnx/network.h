// An ONNX model as it is held between runs: nodes on numbered slots, with no sizes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "headrace/model.h"
#include "onnx/tensor.h"

namespace headrace::onnx {

struct Operator;

using Slot = int32_t;
// An optional input or output that is left out.
constexpr Slot kNoSlot = -1;

// A single number is a list of one.
struct Attribute {
  std::string name;
  std::vector<int64_t> integers;
  std::vector<float> floats;
  std::vector<std::string> texts;
  Tensor tensor;
};

struct NetworkNode {
  const Operator* op = nullptr;
  std::string name;
  std::vector<Slot> inputs, outputs;
  std::vector<Attribute> attributes;

  // kNoSlot past the end.
  Slot input(size_t index) const { return index < inputs.size() ? inputs[index] : kNoSlot; }
  const Attribute* find(std::string_view attribute) const;
  // These throw ShapeError if the attribute is of another kind, or is missing and has no default.
  int64_t integer(std::string_view attribute, std::optional<int64_t> otherwise = {}) const;
  float real(std::string_view attribute, float otherwise) const;
  std::string_view text(std::string_view attribute, std::string_view otherwise) const;
  Dims integers(std::string_view attribute, const Dims& otherwise = {}) const;
};

struct Network {
  std::vector<NetworkNode> nodes;
  std::vector<Tensor> constants;  // For every slot; null unless its value is known.
  std::vector<TensorInfo> inputs, outputs;
  std::vector<Slot> input_slots, output_slots;
  std::map<std::string, std::string> metadata;

  Slot add_slot(Tensor constant = {}) {
    constants.push_back(std::move(constant));
    return static_cast<Slot>(constants.size() - 1);
  }
};

// The dtype of one of ONNX's numbered element types, if we have it.
std::optional<DType> dtype_of_code(int64_t code);
std::string name_of_code(int64_t code);

// A text from the file, made safe to show: short, and in printable ASCII.
std::string printable(std::string_view text);

}  // namespace headrace::onnx
