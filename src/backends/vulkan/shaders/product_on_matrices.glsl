// Products and convolutions on matrix units: 16-bit operands, float32 sums, with bias, shift, activation or gate, and
// residuals fused. Bound by the matrix units and by shared memory's bandwidth, which larger parts relieve.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"
#include "matrices.glsl"
#include "product.glsl"
#include "tile_constants.glsl"
#include "product_tile.glsl"
#include "tile_results.glsl"
#include "halo.glsl"

const uint kDown = kPartRows / kM, kAcross = kPartColumns / kN, kDeep = kRowVectors * 8 / kK;
const uint kPartsAcross = kTileColumns / kPartColumns;
#define PART_ROW (gl_SubgroupID / kPartsAcross * kPartRows)
#define PART_NUMBER (gl_SubgroupID % kPartsAcross)

shared uvec4 tile[kSharedVectors];
SUMS part[kDown * kAcross];
// Two sets, one of which is loaded while the other is multiplied.
LEFT lefts[2 * kDown];
RIGHT rights[2 * kAcross];

uint column_of(uint slot) { return paired_column(slot / kPartColumns, slot % kPartColumns, kPartColumns); }
uvec4 load_vector(uint64_t base, uint index) { return AT128(base, index); }
void stash(uint index, uvec4 vector) { tile[index] = vector; }

// Where a row of the tile lies among those in shared memory.
uint slot_of(uint row) { return kHalo ? row / kLine * kHaloLine + row % kLine : row; }

void load_set(uint k, uint left_start, uint right_start) {
  left_start += slot_of(PART_ROW) * kRowStride + k * kK / 8;
  right_start += PART_NUMBER * kPartColumns * kRowStride + k * kK / 8;
  UNROLL for (uint i = 0; i < kDown; ++i) {
    coopMatLoad(lefts[k % 2 * kDown + i], tile, left_start + slot_of(i * kM) * kRowStride, kRowStride, BY_ROWS);
  }
  UNROLL for (uint j = 0; j < kAcross; ++j) {
    coopMatLoad(rights[k % 2 * kAcross + j], tile, right_start + j * kN * kRowStride, kRowStride, BY_COLUMNS);
  }
}

void multiply_set(uint k) {
  UNROLL for (uint j = 0; j < kAcross; ++j) {
    UNROLL for (uint i = 0; i < kDown; ++i) {
      part[i * kAcross + j] = coopMatMulAdd(lefts[k % 2 * kDown + i], rights[k % 2 * kAcross + j], part[i * kAcross + j]);
    }
  }
}

void begin_step(uint left_start, uint right_start) { load_set(0, left_start, right_start); }

void continue_step(uint left_start, uint right_start) {
  UNROLL for (uint k = 0; k + 1 < kDeep; ++k) {
    load_set(k + 1, left_start, right_start);
    multiply_set(k);
  }
}

void end_step() { multiply_set(kDeep - 1); }

// A part's results leave through shared memory, in strips of kM rows. A lane takes kRunsDown runs in each of kTurns.
const uint kStripStride = kPartColumns / 4 + 1, kRunsAcross = kPartColumns / (kGated ? 8 : 4);
const uint kLanesAcross = (kRunsAcross | kLanes) & (0 - (kRunsAcross | kLanes)), kLanesDown = kLanes / kLanesAcross;
const uint kTurns = kRunsAcross / kLanesAcross, kRunsDown = (kM + kLanesDown - 1) / kLanesDown;
const uint kStripRuns = kTurns * kRunsDown;

uint strip_row(uint run) { return LANE / kLanesAcross + run % kRunsDown * kLanesDown; }
uint strip_run(uint turn) { return turn * kLanesAcross + LANE % kLanesAcross; }
uint column_in(uint turn) { return first_column + 4 * (PART_NUMBER * kRunsAcross + strip_run(turn)); }

Row row_in(Pixel corner, uint strip, uint run) {
  const uint start = PART_ROW + strip * kM;
  Row row = kHalo ? find_row(corner, start / kLine, strip * kM % kLine + strip_row(run)) : find_row(first_row + start + strip_row(run));
  row.exists = row.exists && (kLanesDown <= kM || strip_row(run) < kM);
  return row;
}

uvec4 fetch_residuals(Pixel corner, uint strip, uint run) {
  return has_residuals() ? fetch_residuals(row_in(corner, strip, run), column_in(run / kRunsDown)) : uvec4(0);
}

void put_part(Pixel corner) {
  const float factor = kMakesSums ? 1 : find_gain();
  mat2x4 biases[kTurns];
  UNROLL for (uint turn = 0; turn < kTurns; ++turn) {
    biases[turn] = load_biases(column_in(turn));
    if (kHalo && !kMakesSums && column_in(turn) < columns) biases[turn][0] += load_shift(true, corner, column_in(turn));
  }
  const uint own = gl_SubgroupID * kM * kStripStride;
  uvec4 residuals[kStripRuns], next_residuals[kStripRuns];
  UNROLL for (uint run = 0; run < kStripRuns; ++run) next_residuals[run] = fetch_residuals(corner, 0, run);
  [[dont_unroll]] for (uint strip = 0; strip < kDown; ++strip) {
    UNROLL for (uint run = 0; run < kStripRuns; ++run) {
      residuals[run] = next_residuals[run];
      if (strip + 1 < kDown) next_residuals[run] = fetch_residuals(corner, strip + 1, run);
    }
    // An index that is not constant would move all the sums from registers to memory.
    UNROLL for (uint i = 0; i < kDown * kAcross; ++i) {
      if (i / kAcross == strip) coopMatStore(part[i], tile, own + i % kAcross * kN / 4, kStripStride, BY_ROWS);
    }
    subgroup_sync();
    vec4 values[kStripRuns], gates[kStripRuns];
    UNROLL for (uint run = 0; run < kStripRuns; ++run) {
      const uint index = own + strip_row(run) % kM * kStripStride + strip_run(run / kRunsDown);
      values[run] = uintBitsToFloat(tile[index]);
      gates[run] = kGated ? uintBitsToFloat(tile[index + kRunsAcross]) : vec4(0);
    }
    subgroup_sync();
    UNROLL for (uint run = 0; run < kStripRuns; ++run) {
      const uint turn = run / kRunsDown;
      put_run(row_in(corner, strip, run), column_in(turn), values[run], gates[run], factor, biases[turn], residuals[run]);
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
  put_part(corner);
}
