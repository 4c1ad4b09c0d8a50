// A seeded random graph.
#pragma once

#include <random>

#include "engine/sketch.h"

namespace headrace::testing {

// Every value is [2, channels, 4, 4], so that most pairs fit together and every rewrite finds matches.
class RandomSketch : public Sketch {
 public:
  explicit RandomSketch(uint32_t seed) : random_(seed) {
    values_ = {input({2, 4, 4, 4}), build::move_axis(graph, input({2, 4, 4, 8}), 3, 1)};
    for (int i = 0; i < 24; ++i) values_.push_back(next(pick()));
    for (const Value value : {values_.back(), pick(), pick()}) {
      graph.add_output(value, dense_strides(graph.shape(value), below(2) == 0 ? Axes{0, 1, 2, 3} : Axes{0, 2, 3, 1}));
    }
  }

 private:
  int64_t below(size_t bound) { return static_cast<int64_t>(random_() % bound); }
  // Mostly the newest, so that chains form.
  Value pick() { return below(3) > 0 ? values_.back() : values_[below(values_.size())]; }

  Value next(Value x) {
    const int64_t channels = graph.shape(x)[1];
    const Value other = values_[below(values_.size())];
    switch (below(13)) {
      case 0: return conv(x, 4 + 4 * below(2));
      case 1: return conv(x, 4 + 2 * below(3), 1);
      case 2: return norm(x);
      case 3: return apply(Opcode::kSilu, {x});
      case 4: return apply(Opcode::kMul, {x, apply(Opcode::kTanh, {x})});
      case 5: return add(x, input({2, channels, 1, 1}));
      case 6: return add(graph.shape(other)[1] == channels ? other : conv(other, channels, 1), x);
      case 7: return build::concat(graph, {x, other}, 1);
      case 8: return channels < 4 ? x : build::slice(graph, x, 1, below(3), channels - 2);
      case 9: return build::permute(graph, x, {0, 1, 3, 2});
      case 10: return linear(x, 4);
      case 11: return build::softmax(graph, x, below(4));
      default: return build::replace_slice(graph, x, apply(Opcode::kNeg, {build::slice(graph, x, 2, 0, 2)}), 2, 1);
    }
  }

  std::mt19937 random_;
  std::vector<Value> values_;
};

}  // namespace headrace::testing
