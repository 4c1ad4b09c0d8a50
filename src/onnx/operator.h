// The ONNX ops that we have, and what each is handed when it runs. operators/ defines them, a family to a file.
#pragma once

#include "onnx/evaluator.h"
#include "onnx/network.h"

namespace headrace::onnx {

// One node at a time, with all the Evaluator's steps at hand.
class Call : public Evaluator {
 public:
  using Evaluator::Evaluator;

  // Fills the slots of the node's outputs. Errors gain the node's name and its inputs' types.
  void run(const NetworkNode& node, std::vector<Tensor>& slots);

  const NetworkNode& node() const { return *node_; }
  size_t input_count() const { return node_->inputs.size(); }
  // Null if it is left out.
  const Tensor& optional(size_t index) const;
  const Tensor& in(size_t index) const;
  // An input of a few integers, or of one, read on the host.
  Dims integers(size_t index);
  int64_t integer(size_t index);
  // For the outputs after the first.
  bool wants(size_t output) const { return output < node_->outputs.size() && node_->outputs[output] != kNoSlot; }
  void set(size_t output, Tensor tensor);

  uint64_t seed = 0;
  int64_t draws = 0;  // By random ops so far.
  bool allow_tf32 = false;

 private:
  std::string describe() const;

  const NetworkNode* node_ = nullptr;
  std::vector<Tensor>* slots_ = nullptr;
};

struct Operator {
  enum class Kind : uint8_t {
    kLight,   // May be done on the host, and so folded.
    kHeavy,   // Always a kernel.
    kRandom,  // Two equal nodes differ.
  };
  std::string_view name;
  // Returns the first output.
  Tensor (*run)(Call&);
  std::string_view attributes;  // Those that it knows, with spaces between.
  Kind kind = Kind::kLight;
  // Names a setting of the node that is not supported, or returns nothing.
  std::string (*refusal)(const NetworkNode&) = nullptr;
};

// Names that start with this are made by fuse(), and no file may use them.
constexpr std::string_view kOwnPrefix = "headrace.";

const Operator* find_operator(std::string_view name);
std::vector<std::string> operator_names();

// From [-rank, rank) to [0, rank).
int64_t checked_axis(int64_t axis, int64_t rank);
// Likewise, and no axis may repeat.
Dims checked_axes(Dims axes, int64_t rank);
// Throws ShapeError with the problem.
void expect(bool holds, std::string_view problem);

namespace operators {

std::span<const Operator> arithmetic();
std::span<const Operator> convolutions();
std::span<const Operator> indexing();
std::span<const Operator> norms();
std::span<const Operator> products();
std::span<const Operator> reductions();
std::span<const Operator> resizing();
std::span<const Operator> shapes();
std::span<const Operator> signals();
std::span<const Operator> sources();

}  // namespace operators
}  // namespace headrace::onnx
