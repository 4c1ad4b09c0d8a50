// Products and convolutions on matrix units: float16 operands, float32 sums, with bias, shift, activation or gate, and
// residuals fused. Bound by the matrix units and by shared memory's bandwidth, which larger parts relieve.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"
#include "matrices.glsl"
#include "product.glsl"
#include "tile_constants.glsl"

// A part's results leave through shared memory, kM rows at a time, and each lane takes runs of four columns.
const uint kStripStride = kPartColumns / 4 + 1, kRunsAcross = kPartColumns / (kGated ? 8 : 4);
const uint kLanesAcross = kRunsAcross < kLanes ? kRunsAcross : kLanes, kLanesDown = kLanes / kLanesAcross;
const uint kRunRows = (kM + kLanesDown - 1) / kLanesDown;
#include "product_tile.glsl"
#include "halo.glsl"

const uint kDown = kPartRows / kM, kAcross = kPartColumns / kN, kPartsAcross = kTileColumns / kPartColumns;

shared uvec4 tile[kSharedVectors];
SUMS part[kDown * kAcross];

uint column_of(uint slot) { return paired_column(slot / kPartColumns, slot % kPartColumns, kPartColumns); }
uvec4 load_vector(uint64_t base, uint index) { return AT128(base, index); }
void stash(uint index, uvec4 vector) { tile[index] = vector; }

// Where a row of the tile lies among those in shared memory.
uint slot_of(uint row) { return kHalo ? row / kLine * kHaloLine + row % kLine : row; }

void multiply(uint left_start, uint right_start) {
  left_start += slot_of(gl_SubgroupID / kPartsAcross * kPartRows) * kRowStride;
  right_start += gl_SubgroupID % kPartsAcross * kPartColumns * kRowStride;
  UNROLL for (uint k = 0; k < kRowVectors; k += kK / 8) {
    LEFT left[kDown];
    UNROLL for (uint i = 0; i < kDown; ++i) coopMatLoad(left[i], tile, left_start + slot_of(i * kM) * kRowStride + k, kRowStride, BY_ROWS);
    UNROLL for (uint j = 0; j < kAcross; ++j) {
      RIGHT right;
      coopMatLoad(right, tile, right_start + j * kN * kRowStride + k, kRowStride, BY_COLUMNS);
      UNROLL for (uint i = 0; i < kDown; ++i) part[i * kAcross + j] = coopMatMulAdd(left[i], right, part[i * kAcross + j]);
    }
  }
}

void main() {
  find_tile();
  UNROLL for (uint i = 0; i < kDown * kAcross; ++i) part[i] = SUMS(0);
  const Pixel corner = find_corner();
  if (kHalo) run_through_halos(corner);
  else run_through_depth();
  barrier();
  const uint strip = gl_SubgroupID * kM * kStripStride, lane_row = LANE / kLanesAcross;
  UNROLL for (uint i = 0; i < kDown; ++i) {
    UNROLL for (uint j = 0; j < kAcross; ++j) coopMatStore(part[i * kAcross + j], tile, strip + j * kN / 4, kStripStride, BY_ROWS);
    subgroup_sync();
    const uint row = gl_SubgroupID / kPartsAcross * kPartRows + i * kM;
    line = Pixel(plane, corner.image, corner.y + row / kLine, 0);
    UNROLL for (uint turn = 0; turn < kRunsAcross / kLanesAcross; ++turn) {
      if ((kLanesDown > kM && lane_row >= kM) || (kHalo && line.y >= height.value)) continue;
      const uint run = turn * kLanesAcross + LANE % kLanesAcross;
      vec4 values[kRunRows], gates[kRunRows];
      UNROLL for (uint r = 0; r < kRunRows; ++r) {
        const uint index = strip + (lane_row + r * kLanesDown) * kStripStride + run;
        values[r] = uintBitsToFloat(tile[index]);
        gates[r] = kGated ? uintBitsToFloat(tile[index + kRunsAcross]) : vec4(0);
      }
      put_rows((kHalo ? corner.x + row % kLine : first_row + row) + lane_row, kLanesDown,
               first_column + 4 * (gl_SubgroupID % kPartsAcross * kRunsAcross + run), values, gates);
    }
    subgroup_sync();
  }
}
