// What both attention kernels share. Queries, keys and values have whole aligned vectors, which their strides count.
layout(constant_id = 2) const uint kType = 0;  // Of the result and of an additive mask.
layout(constant_id = 3) const bool kAligned = false;
layout(constant_id = 4) const uint kMask = 0;
const uint kUnmasked = 0, kCausal = 1, kAdditive = 2, kBoolean = 3;

ARGUMENTS(uint64_t result; uint64_t query; uint64_t key; uint64_t value; uint64_t mask; uint64_t scales[3];);

TABLE {
  uint heads, queries, keys, size, vectors, tiles, slices;
  float scale;
  uvec3 query_strides, key_strides, value_strides, result_strides;  // By image, token and head.
  uvec4 mask_strides;
};

// The running maximum starts here and not at -inf, so that a row of hidden keys gives zeros and no NaN.
#define kLowest uintBitsToFloat(0xff7fffffu)
const float kLog2OfE = 1.44269504089;

uint image, head;

uint index_of(uvec3 strides, uint token) { return image * strides.x + token * strides.y + head * strides.z; }

float masked(float score, uint query_number, uint key_number) {
  if (kMask >= kAdditive) {
    const uint index = image * mask_strides.x + head * mask_strides.y + min(query_number, queries - 1) * mask_strides.z +
                       min(key_number, keys - 1) * mask_strides.w;
    if (kMask == kAdditive) score += load(kType, mask, index);
    else if (uint(AT8(mask, index)) == 0) score = -kInfinity;
  }
  return key_number >= keys || (kMask == kCausal && key_number > query_number) ? -kInfinity : score;
}

// `total` is the sum of the query's weights.
void store_output(uint query_number, uint column, vec4 sums, float total) {
  if (query_number >= queries || column >= size) return;
  store_run(kType, kAligned, result, index_of(result_strides, query_number) + column, size - column,
            total == 0 ? vec4(0) : sums / total);
}
