// Flash attention on matrix units: float16 operands and weights, float32 scores and sums.
//
// Vulkan does not say which lane holds which element of a matrix, so a row's maximum costs a trip through shared memory.
// Scores are therefore measured from a maximum that is allowed to lag, and that trip is made only when the weights grow
// enough to endanger float16. Everything else works on a lane's own elements.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"
#include "attention.glsl"
#include "matrices.glsl"

layout(constant_id = 5) const uint kSize = 64;  // The head's, rounded up to 16.
layout(constant_id = 6) const uint kRows = 32;  // Queries for each subgroup.
layout(constant_id = 7) const uint kKeys = 64;  // In each step.
layout(constant_id = 8) const uint kOwnVectors = 256;

const uint kDown = kRows / kM, kAcross = kKeys / kN, kDeep = kSize / kK, kWide = kSize / kN;
const uint kVectors = kSize / 8, kStride = kVectors + 1, kValuesStart = kKeys * kStride, kOwnStart = 2 * kValuesStart;
const uint kLoads = (kKeys * kVectors + kThreads - 1) / kThreads;
const uint kWeightStride = kKeys / 8 + 1, kSumsStride = kN / 4 + 1;
// An additive mask may hold the lowest float, which only a difference can be scaled from.
const bool kIsNatural = kMask == kAdditive;

// Keys, values, and each subgroup's own space.
shared uvec4 tile[kOwnStart + kThreads / kLanes * kOwnVectors];
#define OWN (kOwnStart + gl_SubgroupID * kOwnVectors)
#define EACH_ELEMENT(e, matrix) UNROLL for (int e = 0; e < matrix.length(); ++e)

// The including shader defines it. It puts them in shared memory as float16, with rows kWeightStride apart.
void store_weights(SUMS weights, uint start);

float weight_of(float below) { return exp2(kIsNatural ? below * kLog2OfE : below); }

// Gives each element its row's maximum, or sum.
SUMS reduce_rows(SUMS x, bool adds) {
  coopMatStore(x, tile, OWN, kSumsStride, BY_ROWS);
  subgroup_sync();
  for (uint row = LANE; row < kM; row += kLanes) {
    float whole = adds ? 0 : -kInfinity;
    UNROLL for (uint i = 0; i < kN / 4; ++i) {
      const vec4 run = uintBitsToFloat(tile[OWN + row * kSumsStride + i]);
      whole = adds ? whole + sum_of(run) : max(whole, max_of(run));
    }
    UNROLL for (uint i = 0; i < kN / 4; ++i) tile[OWN + row * kSumsStride + i] = uvec4(floatBitsToUint(whole));
  }
  subgroup_sync();
  coopMatLoad(x, tile, OWN, kSumsStride, BY_ROWS);
  subgroup_sync();
  return x;
}

// Each element is its own row * kN + column.
SUMS find_places() {
  for (uint i = LANE; i < kM * kN / 4; i += kLanes) {
    tile[OWN + i / (kN / 4) * kSumsStride + i % (kN / 4)] = floatBitsToUint(vec4(4 * i) + vec4(0, 1, 2, 3));
  }
  subgroup_sync();
  SUMS places;
  coopMatLoad(places, tile, OWN, kSumsStride, BY_ROWS);
  subgroup_sync();
  return places;
}

uvec4 fetched_keys[kLoads], fetched_values[kLoads];

void fetch(uint first_key) {
  UNROLL for (uint i = 0; i < kLoads; ++i) {
    const uint slot = THREAD + i * kThreads, token = first_key + slot / kVectors, vector = slot % kVectors;
    fetched_keys[i] = fetched_values[i] = uvec4(0);
    if (slot < kKeys * kVectors && token < keys && vector < vectors) {
      fetched_keys[i] = AT128(key, index_of(key_strides, token) + vector);
      fetched_values[i] = AT128(value, index_of(value_strides, token) + vector);
    }
  }
}

void stash() {
  UNROLL for (uint i = 0; i < kLoads; ++i) {
    const uint slot = THREAD + i * kThreads, index = slot / kVectors * kStride + slot % kVectors;
    if (kKeys * kVectors % kThreads != 0 && slot >= kKeys * kVectors) continue;
    tile[index] = fetched_keys[i];
    tile[kValuesStart + index] = fetched_values[i];
  }
}

LEFT query_parts[kDown * kDeep];

void load_queries(uint first_query) {
  const uint kAtOnce = kKeys / 8;
  UNROLL for (uint first = 0; first < kVectors; first += kAtOnce) {
    UNROLL for (uint turn = 0; turn < (kRows * kAtOnce + kLanes - 1) / kLanes; ++turn) {
      const uint slot = min(LANE + turn * kLanes, kRows * kAtOnce - 1), row = slot / kAtOnce, vector = first + slot % kAtOnce;
      uvec4 fetched = uvec4(0);
      if (vector < vectors) fetched = AT128(query, index_of(query_strides, min(first_query + row, queries - 1)) + vector);
      tile[OWN + row * kWeightStride + slot % kAtOnce] = fetched;
    }
    subgroup_sync();
    UNROLL for (uint k = 0; k < kKeys / kK; ++k) {
      UNROLL for (uint i = 0; i < kDown; ++i) {
        if (first * 8 / kK + k >= kDeep) continue;
        coopMatLoad(query_parts[i * kDeep + min(first * 8 / kK + k, kDeep - 1)], tile,
                    OWN + i * kM * kWeightStride + k * kK / 8, kWeightStride, BY_ROWS);
      }
    }
    subgroup_sync();
  }
}

SUMS tops[kDown], totals[kDown], sums[kDown * kWide], scores[kDown * kAcross];

// Puts the scores' weights in shared memory, and adds them up. True if they are so large that the tops must rise.
bool weigh(float factor, out SUMS more[kDown]) {
  float largest = 0;
  UNROLL for (uint i = 0; i < kDown; ++i) {
    UNROLL for (uint j = 0; j < kAcross; ++j) {
      SUMS weights = scores[i * kAcross + j];
      EACH_ELEMENT(e, weights) {
        precise const float below = fma(weights[e], factor, -tops[i][e]);
        weights[e] = weight_of(below);
      }
      if (j == 0) more[i] = weights;
      else more[i] += weights;
      store_weights(weights, OWN + i * kM * kWeightStride + j * kN / 8);
    }
    EACH_ELEMENT(e, more[0]) largest = max(largest, more[i][e]);
  }
  return largest > 1024;
}

void raise_tops(float factor) {
  subgroup_sync();
  UNROLL for (uint i = 0; i < kDown; ++i) {
    SUMS peaks = scores[i * kAcross];
    EACH_ELEMENT(e, peaks) {
      UNROLL for (uint j = 1; j < kAcross; ++j) peaks[e] = max(peaks[e], scores[i * kAcross + j][e]);
      peaks[e] *= factor;
    }
    peaks = reduce_rows(peaks, false);
    EACH_ELEMENT(e, peaks) {
      const float top = max(tops[i][e], peaks[e]);
      precise const float drop = tops[i][e] - top;
      const float kept = weight_of(drop);
      tops[i][e] = top;
      totals[i][e] *= kept;
      UNROLL for (uint j = 0; j < kWide; ++j) sums[i * kWide + j][e] *= kept;
    }
  }
}

void main() {
  image = GROUP;
  const uint tile_rows = kThreads / kLanes * kRows, tile_start = take(image, tiles) * tile_rows;
  const uint first_query = tile_start + gl_SubgroupID * kRows;
  head = take(image, heads);
  float full_scale = kIsNatural ? scale : scale * kLog2OfE;
  if (scales[0] != 0) full_scale *= load(kFloat32, scales[0], 0) * load(kFloat32, scales[1], 0);
  fetch(0);
  load_queries(first_query);
  UNROLL for (uint i = 0; i < kDown; ++i) {
    tops[i] = SUMS(kLowest);
    totals[i] = SUMS(0);
    UNROLL for (uint j = 0; j < kWide; ++j) sums[i * kWide + j] = SUMS(0);
  }

  const uint end = kMask == kCausal ? min(keys, tile_start + tile_rows) : keys;
  [[dont_unroll]] for (uint first_key = 0; first_key < end; first_key += kKeys) {
    barrier();
    stash();
    barrier();
    fetch(first_key + kKeys);
    UNROLL for (uint i = 0; i < kDown * kAcross; ++i) scores[i] = SUMS(0);
    UNROLL for (uint k = 0; k < kDeep; ++k) {
      UNROLL for (uint j = 0; j < kAcross; ++j) {
        RIGHT right;
        coopMatLoad(right, tile, j * kN * kStride + k * kK / 8, kStride, BY_COLUMNS);
        UNROLL for (uint i = 0; i < kDown; ++i) {
          scores[i * kAcross + j] = coopMatMulAdd(query_parts[i * kDeep + k], right, scores[i * kAcross + j]);
        }
      }
    }

    // A positive scale keeps the order of the scores, so it can wait for the exponential's multiply-add.
    float factor = full_scale;
    if (kMask != kUnmasked || first_key + kKeys > keys || !(full_scale > 0)) {
      const SUMS places = find_places();
      factor = 1;
      UNROLL for (uint i = 0; i < kDown * kAcross; ++i) {
        EACH_ELEMENT(e, places) {
          const uint place = uint(places[e]);
          scores[i][e] = masked(scores[i][e] * full_scale, first_query + i / kAcross * kM + place / kN,
                                first_key + i % kAcross * kN + place % kN);
        }
      }
    }

    SUMS more[kDown];
    if (subgroupAny(weigh(factor, more))) {
      raise_tops(factor);
      weigh(factor, more);
    }
    UNROLL for (uint i = 0; i < kDown; ++i) totals[i] += more[i];
    subgroup_sync();
    UNROLL for (uint k = 0; k < kKeys / kK; ++k) {
      LEFT left[kDown];
      UNROLL for (uint i = 0; i < kDown; ++i) {
        coopMatLoad(left[i], tile, OWN + i * kM * kWeightStride + k * kK / 8, kWeightStride, BY_ROWS);
      }
      UNROLL for (uint j = 0; j < kWide; ++j) {
        RIGHT right;
        coopMatLoad(right, tile, kValuesStart + k * kK * kStride + j * kN / 8, kStride, BY_ROWS);
        UNROLL for (uint i = 0; i < kDown; ++i) sums[i * kWide + j] = coopMatMulAdd(left[i], right, sums[i * kWide + j]);
      }
    }
  }

  subgroup_sync();
  const float value_scale = scales[2] != 0 ? load(kFloat32, scales[2], 0) : 1;
  UNROLL for (uint i = 0; i < kDown; ++i) {
    const SUMS total = reduce_rows(totals[i], true);
    UNROLL for (uint j = 0; j < kWide; ++j) {
      SUMS y = sums[i * kWide + j];
      EACH_ELEMENT(e, y) y[e] = total[e] == 0 ? 0 : y[e] * (1 / total[e]) * value_scale;
      coopMatStore(y, tile, OWN, kSumsStride, BY_ROWS);
      subgroup_sync();
      UNROLL for (uint turn = 0; turn < (kM * kN / 4 + kLanes - 1) / kLanes; ++turn) {
        const uint slot = LANE + turn * kLanes, row = slot / (kN / 4), run = slot % (kN / 4);
        if (row >= kM) continue;
        store_output(first_query + i * kM + row, j * kN + 4 * run, uintBitsToFloat(tile[OWN + row * kSumsStride + run]), 1);
      }
      subgroup_sync();
    }
  }
}
