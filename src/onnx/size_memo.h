// Exporters repeat the same arithmetic on sizes in every layer. A run does each piece of it once.
#pragma once

#include <unordered_map>

#include "onnx/operator.h"

namespace headrace::onnx {

class SizeMemo {
 public:
  explicit SizeMemo(const Network& network);

  // Fills the outputs of the network's node `index`, from an equal node on equal inputs if one has run.
  void run(size_t index, Call& call, std::vector<Tensor>& slots);
  // Between runs.
  void clear() { results_.clear(); }

 private:
  struct Hash {
    size_t operator()(const Dims& key) const;
  };
  static constexpr int32_t kNoKind = -1;

  const Network& network_;
  // For each node that depends only on sizes and constants: a number shared by those of the same op and attributes.
  std::vector<int32_t> kinds_;
  // For each slot: its tensor is a constant or one of the results, so that its address tells its value.
  std::vector<uint8_t> is_kept_;
  std::unordered_map<Dims, Tensor, Hash> results_;
};

}  // namespace headrace::onnx
