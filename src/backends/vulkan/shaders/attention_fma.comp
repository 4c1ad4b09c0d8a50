// Flash attention without matrix units, all in float32. 128 threads take 64 queries through 64 keys at a time; each has
// 4 x 8 scores, and 4 x 4 sums for each 32 columns of its slice of the head. Bound by arithmetic and shared memory.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "attention.glsl"

layout(constant_id = 5) const uint kChunks = 2;  // Of 32 columns, in a slice.

// First 32 columns of the queries and of the keys, and then the weights and 32 columns of the values.
const uint kStride = 9, kKeysStart = 64 * kStride, kWeightStride = 17, kValuesStart = 64 * kWeightStride;
shared vec4 tile[kValuesStart + 64 * 8];

vec4 load_vector(uint64_t tensor, uvec3 strides, uint token, uint count, uint vector) {
  return token < count && vector < vectors ? load4(kType, tensor, 4 * (index_of(strides, token) + vector)) : vec4(0);
}

// Eight neighbouring lanes share their queries.
vec4 row_max(vec4 x) {
  UNROLL for (uint apart = 1; apart < 8; apart *= 2) x = max(x, subgroupShuffleXor(x, apart));
  return x;
}

vec4 row_sum(vec4 x) {
  UNROLL for (uint apart = 1; apart < 8; apart *= 2) x += subgroupShuffleXor(x, apart);
  return x;
}

void main() {
  image = GROUP;
  const uint first_vector = take(image, slices) * kChunks * 8, first_query = take(image, tiles) * 64;
  head = take(image, heads);
  const uint across = THREAD % 8, down = THREAD / 8;
  vec4 top = vec4(kLowest), total = vec4(0);  // A component for each query.
  mat4 sums[kChunks];                         // A column for each query.
  UNROLL for (uint chunk = 0; chunk < kChunks; ++chunk) sums[chunk] = mat4(0);

  const uint end = kMask == kCausal ? min(keys, first_query + 64) : keys;
  for (uint first_key = 0; first_key < end; first_key += 64) {
    vec4 scores[8];  // Of the keys 8 * across + j.
    UNROLL for (uint j = 0; j < 8; ++j) scores[j] = vec4(0);
    for (uint first = 0; first < vectors; first += 8) {
      vec4 fetched[8];
      UNROLL for (uint i = 0; i < 4; ++i) {
        const uint slot = down + 16 * i;
        fetched[i] = load_vector(query, query_strides, first_query + slot, queries, first + across);
        fetched[4 + i] = load_vector(key, key_strides, first_key + slot % 8 * 8 + slot / 8, keys, first + across);
      }
      barrier();
      UNROLL for (uint i = 0; i < 8; ++i) tile[(down + 16 * i) * kStride + across] = fetched[i];
      barrier();
      [[dont_unroll]] for (uint k = 0; k < min(8, vectors - first); ++k) {
        vec4 left[4];
        UNROLL for (uint i = 0; i < 4; ++i) left[i] = tile[(down + 16 * i) * kStride + k];
        UNROLL for (uint j = 0; j < 8; ++j) {
          const vec4 right = tile[kKeysStart + (across + 8 * j) * kStride + k];
          UNROLL for (uint term = 0; term < 16; ++term) {
            scores[j][term % 4] = fma(left[term % 4][term / 4], right[term / 4], scores[j][term % 4]);
          }
        }
      }
    }

    vec4 new_top = top;
    UNROLL for (uint j = 0; j < 8; ++j) {
      UNROLL for (uint i = 0; i < 4; ++i) {
        scores[j][i] = masked(scores[j][i] * scale, first_query + down + 16 * i, first_key + 8 * across + j);
      }
      new_top = max(new_top, scores[j]);
    }
    new_top = row_max(new_top);
    precise const vec4 drop = top - new_top;
    const vec4 kept = exp(drop);
    top = new_top;
    total *= kept;
    UNROLL for (uint j = 0; j < 8; ++j) {
      precise const vec4 below = scores[j] - top;
      total += scores[j] = exp(below);
    }
    barrier();
    UNROLL for (uint i = 0; i < 4; ++i) {
      const uint index = (down + 16 * i) * kWeightStride + across;
      tile[index] = vec4(scores[0][i], scores[1][i], scores[2][i], scores[3][i]);
      tile[index + 8] = vec4(scores[4][i], scores[5][i], scores[6][i], scores[7][i]);
    }

    UNROLL for (uint chunk = 0; chunk < kChunks; ++chunk) {
      vec4 fetched[4];
      UNROLL for (uint i = 0; i < 4; ++i) {
        fetched[i] = load_vector(value, value_strides, first_key + down + 16 * i, keys, first_vector + 8 * chunk + across);
        sums[chunk][i] *= kept[i];
      }
      if (chunk > 0) barrier();
      UNROLL for (uint i = 0; i < 4; ++i) tile[kValuesStart + (down + 16 * i) * 8 + across] = fetched[i];
      barrier();
      [[dont_unroll]] for (uint k = 0; k < 16; ++k) {
        vec4 rows[4];
        UNROLL for (uint j = 0; j < 4; ++j) rows[j] = tile[kValuesStart + (k % 8 * 8 + k / 8 * 4 + j) * 8 + across];
        UNROLL for (uint i = 0; i < 4; ++i) {
          const vec4 weights = tile[(down + 16 * i) * kWeightStride + k];
          UNROLL for (uint j = 0; j < 4; ++j) sums[chunk][i] = fma(vec4(weights[j]), rows[j], sums[chunk][i]);
        }
      }
    }
  }

  total = row_sum(total);
  UNROLL for (uint chunk = 0; chunk < kChunks; ++chunk) {
    UNROLL for (uint i = 0; i < 4; ++i) {
      store_output(first_query + down + 16 * i, 4 * (first_vector + 8 * chunk + across), sums[chunk][i], total[i]);
    }
  }
}
