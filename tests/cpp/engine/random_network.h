// A seeded random network: the layers of image models, in any order and at any size.
#pragma once

#include <random>

#include "engine/sketch.h"

namespace headrace::testing {

// Every value is [batch, channels, height, width], and stays near unit size, so that one tolerance suits all.
class RandomNetwork : public Sketch {
 public:
  explicit RandomNetwork(uint32_t seed);

  // From `low` to `high`, both included.
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(random_() % (high - low + 1)); }

 private:
  bool chance(int64_t one_in) { return between(1, one_in) == 1; }
  int64_t some_channels();
  Value some_earlier() { return values_[between(0, std::ssize(values_) - 1)]; }
  // [out, ...], scaled so that its product with unit values has unit values.
  Value filter(const Shape& shape);
  Value maybe_vector(int64_t size) { return chance(4) ? kNoValue : weight({size}); }

  Value layer(Value x);
  Value activated(Value x);
  Value projected(Value tokens, int64_t width);
  Value convolved(Value x, int64_t channels, int64_t taps);
  Value oddly_convolved(Value x);
  Value normalised(Value x);
  Value resized(Value x, int64_t height, int64_t width);
  Value pooled(Value x);
  Value joined(Value x);
  Value residual_block(Value x);
  Value attended(Value tokens);
  Value fed_forward(Value tokens);
  Value transformer_block(Value x);

  std::mt19937 random_;
  std::vector<Value> values_;
};

}  // namespace headrace::testing
