// One rounding for every format, so that a stream and a file of the same speech hold the same samples.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace headrace::speech {

inline std::vector<int16_t> to_16_bits(std::span<const float> samples) {
  std::vector<int16_t> rounded(samples.size());
  std::transform(samples.begin(), samples.end(), rounded.begin(), [](float sample) {
    return static_cast<int16_t>(std::lrint(std::clamp(sample, -1.0F, 1.0F) * 32767));
  });
  return rounded;
}

}  // namespace headrace::speech
