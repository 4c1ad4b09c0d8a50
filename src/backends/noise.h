// The Noise op's numbers, for every back end: Philox4x32-10 (Salmon et al., 2011) on the element's position.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/host_device.h"
#include "ops/signals.h"

namespace headrace {

struct RandomWords {
  uint32_t a, b, c, d;
};

constexpr uint32_t low_word(uint64_t x) { return static_cast<uint32_t>(x); }
constexpr uint32_t high_word(uint64_t x) { return static_cast<uint32_t>(x >> 32); }

constexpr RandomWords philox(uint64_t key, uint64_t stream, uint64_t position) {
  RandomWords x{low_word(position), high_word(position), low_word(stream), high_word(stream)};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * x.a;
    const uint64_t second = uint64_t{0xCD9E8D57} * x.c;
    x = {high_word(second) ^ x.b ^ (low_word(key) + round * 0x9E3779B9U), low_word(second),
         high_word(first) ^ x.d ^ (high_word(key) + round * 0xBB67AE85U), low_word(first)};
  }
  return x;
}

// Elements 4 * quad to 4 * quad + 3.
HEADRACE_HOST_DEVICE inline void draw_quad(const Noise& op, int64_t seed, int64_t quad, float* numbers) {
  const RandomWords x = philox(seed, op.stream, quad);
  const auto uniform = [](uint32_t word) { return static_cast<float>(word >> 8) * 0x1p-24F; };
  numbers[0] = uniform(x.a);
  numbers[1] = uniform(x.b);
  numbers[2] = uniform(x.c);
  numbers[3] = uniform(x.d);
  for (int i = 0; op.kind == Noise::Kind::kNormal && i < 4; i += 2) {  // Box and Muller's transform.
    const float radius = sqrtf(-2 * logf(1 - numbers[i]));
    const float angle = 6.2831853F * numbers[i + 1];
    numbers[i] = radius * cosf(angle);
    numbers[i + 1] = radius * sinf(angle);
  }
}

}  // namespace headrace
