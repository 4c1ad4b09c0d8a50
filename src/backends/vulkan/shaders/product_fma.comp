// Products and convolutions without matrix units, all in float32, with the same epilogue fused. A thread sums up to
// 8 x 8 results, with one read of shared memory for 16 multiply-adds: bound by arithmetic.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "product.glsl"
#include "tile_constants.glsl"
#include "product_tile.glsl"
#include "tile_results.glsl"

// A thread's rows and columns are interleaved with its neighbours', so that they read different banks.
const uint kThreadsAcross = kTileColumns / 8, kThreadsDown = kTileRows / kPartRows;

shared vec4 tile[kSharedVectors];
vec4 first_runs[kPartRows], second_runs[kPartRows];

uint column_of(uint slot) {
  const uint j = slot / kThreadsAcross;
  return paired_column(0, j / 4 * (kTileColumns / 2) + slot % kThreadsAcross * 4 + j % 4, kTileColumns);
}

uvec4 load_vector(uint64_t base, uint index) {
  return kOperandType == kFloat32 ? AT128(base, index) : uvec4(AT64(base, index), 0, 0);
}

void stash(uint index, uvec4 vector) {
  tile[index] = kOperandType == kFloat32 ? uintBitsToFloat(vector)
                                         : vec4(widen(kOperandType, vector.x), widen(kOperandType, vector.y));
}

float add_products(vec4 left, vec4 right, float sum) {
  return fma(left.w, right.w, fma(left.z, right.z, fma(left.y, right.y, fma(left.x, right.x, sum))));
}

void begin_step(uint left_start, uint right_start) {}
void end_step() {}

void continue_step(uint left_start, uint right_start) {
  left_start += THREAD / kThreadsAcross * kRowStride;
  right_start += THREAD % kThreadsAcross * kRowStride;
  [[dont_unroll]] for (uint k = 0; k < kRowVectors; ++k) {
    vec4 left[kPartRows];
    UNROLL for (uint i = 0; i < kPartRows; ++i) left[i] = tile[left_start + i * kThreadsDown * kRowStride + k];
    UNROLL for (uint j = 0; j < 8; ++j) {
      const vec4 right = tile[right_start + j * kThreadsAcross * kRowStride + k];
      UNROLL for (uint i = 0; i < kPartRows; ++i) {
        if (j < 4) first_runs[i][j % 4] = add_products(left[i], right, first_runs[i][j % 4]);
        else second_runs[i][j % 4] = add_products(left[i], right, second_runs[i][j % 4]);
      }
    }
  }
}

void put_runs(uint column, vec4 values[kPartRows]) {
  const uint row = first_row + THREAD / kThreadsAcross;
  const float factor = kMakesSums ? 1 : find_gain();
  const mat2x4 biases = load_biases(column);
  uvec4 residuals[kPartRows];
  UNROLL for (uint i = 0; i < kPartRows; ++i) {
    residuals[i] = has_residuals() ? fetch_residuals(find_row(row + i * kThreadsDown), column) : uvec4(0);
  }
  UNROLL for (uint i = 0; i < kPartRows; ++i) {
    put_run(find_row(row + i * kThreadsDown), column, values[i], second_runs[i], factor, biases, residuals[i]);
  }
}

void main() {
  find_tile();
  UNROLL for (uint i = 0; i < kPartRows; ++i) first_runs[i] = second_runs[i] = vec4(0);
  run_through_depth();
  const uint column = first_column + THREAD % kThreadsAcross * 4;
  put_runs(column, first_runs);
  if (!kGated) put_runs(column + kTileColumns / 2, second_runs);
}
