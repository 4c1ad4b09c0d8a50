// A workgroup's tile of a product: its way from memory through registers to shared memory, and its results' way out.
// The including shader defines the four functions that are only declared here.
// Shared memory holds kRowVectors of the depth for each row of a and of b, and one more to spread the banks.
const uint kRowStride = kRowVectors + 1, kStageVectors = (kTileRows + kTileColumns) * kRowStride;
const uint kRowsAtOnce = kThreads / kRowVectors;
const uint kRowLoads = (kTileRows + kRowsAtOnce - 1) / kRowsAtOnce;
const uint kColumnLoads = (kTileColumns + kRowsAtOnce - 1) / kRowsAtOnce;
const uint kPadding = ~0u;

uint split, plane_number, first_row, first_column;
uvec2 plane;
Pixel line;  // With a halo, the line of pixels that is being put out. Rows then count from its start.

void find_tile() {
  split = GROUP;
  first_column = take(split, tiles_across) * (kGated ? kTileColumns / 2 : kTileColumns);
  first_row = take(split, tiles_down) * kTileRows;
  plane_number = take(split, plane_count);
  plane = find_plane(plane_number);
}

// The column of b at `position` in a `span` of the tile's columns, whose second half are the gates of its first.
uint paired_column(uint span_number, uint position, uint span) {
  if (!kGated) return min(first_column + span_number * span + position, columns - 1);
  const uint pair = first_column + span_number * (span / 2) + position % (span / 2);
  return min(pair, columns / 2 - 1) + (position < span / 2 ? 0 : columns / 2);
}

uint column_of(uint slot);
uvec4 load_vector(uint64_t base, uint index);
void stash(uint index, uvec4 vector);
void multiply(uint left_start, uint right_start);

// The row that this thread moves first. Eight lanes write at once, and rows that are four apart share no bank.
uint first_slot() {
  const uint quad = THREAD / kRowVectors;
  return kRowVectors == 4 ? (quad & ~7u) | (quad & 1u) << 2 | (quad >> 1 & 3u) : quad;
}

uint column_starts[kColumnLoads];
uvec4 column_vectors[kColumnLoads];

void find_columns() {
  UNROLL for (uint i = 0; i < kColumnLoads; ++i) {
    column_starts[i] = plane.x * b_by_plane.x + plane.y * b_by_plane.y + column_of(first_slot() + i * kRowsAtOnce) * b_stride;
  }
}

void fetch_columns(bool is_inside, uint position) {
  UNROLL for (uint i = 0; i < kColumnLoads; ++i) {
    column_vectors[i] = uvec4(0);
    if (is_inside) column_vectors[i] = load_vector(b, column_starts[i] + position);
  }
}

void stash_columns(uint start) {
  UNROLL for (uint i = 0; i < kColumnLoads; ++i) {
    const uint slot = first_slot() + i * kRowsAtOnce;
    if (kTileColumns % kRowsAtOnce == 0 || slot < kTileColumns) {
      stash(start + slot * kRowStride + THREAD % kRowVectors, column_vectors[i]);
    }
  }
}

void run_through_depth() {
  const uint vector = THREAD % kRowVectors, slot = first_slot();
  // Indices count vectors. Rows past the end repeat the last, and are dropped by the epilogue.
  uint row_starts[kRowLoads], row_indices[kRowLoads];
  uvec2 corners[kRowLoads];
  UNROLL for (uint i = 0; i < kRowLoads; ++i) {
    Pixel at = find_pixel(plane, min(first_row + slot + i * kRowsAtOnce, rows - 1));
    if (kWindows) at = find_window(at);
    row_indices[i] = row_starts[i] = index_of(a_rows, at);
    corners[i] = uvec2(at.y, at.x);
  }
  find_columns();
  const uint end = min(depth, (split + 1) * split_depth);
  uint position = split * split_depth + vector, tap_start = 0, tap_end = 0;
  uvec4 row_vectors[kRowLoads];

  // Each round fetches a step, multiplies the one before while the loads are under way, and stashes the new one.
  const uint steps = (end - split * split_depth + kRowVectors - 1) / kRowVectors;
  uint stage_start = 0;
  [[dont_unroll]] for (uint step = 0; step <= steps; ++step, position += kRowVectors) {
    if (kWindows && position >= tap_end) {
      const uint number = position / channels;
      const Pixel tap = find_tap(number);
      tap_start = number * channels;
      tap_end = tap_start + channels;
      UNROLL for (uint i = 0; i < kRowLoads; ++i) {
        const bool is_inside = all(lessThan(corners[i] + uvec2(tap.y, tap.x), a_size));
        row_indices[i] = is_inside ? row_starts[i] + index_of(a_rows, tap) : kPadding;
      }
    }
    UNROLL for (uint i = 0; i < kRowLoads; ++i) {
      row_vectors[i] = uvec4(0);
      if (position < end && (!kWindows || row_indices[i] != kPadding)) {
        row_vectors[i] = load_vector(a, row_indices[i] + (position - tap_start));
      }
    }
    fetch_columns(position < end, position);
    if (step > 0) multiply(stage_start, stage_start + kTileRows * kRowStride);
    if (kStages == 1) barrier();
    else stage_start = kStageVectors - stage_start;
    if (step == steps) break;
    const uint first = stage_start + slot * kRowStride + vector;
    UNROLL for (uint i = 0; i < kRowLoads; ++i) {
      if (kTileRows % kRowsAtOnce == 0 || slot + i * kRowsAtOnce < kTileRows) {
        stash(first + i * kRowsAtOnce * kRowStride, row_vectors[i]);
      }
    }
    stash_columns(stage_start + kTileRows * kRowStride);
    barrier();
  }
}

// Four columns of kRunRows rows that lie `apart`. All the loads come first: the result may lie on the residual, so a
// compiler may not move them past the stores.
void put_rows(uint row, uint apart, uint column, vec4 values[kRunRows], vec4 gates[kRunRows]) {
  if (column >= result_columns()) return;
  const uint end = kHalo ? width.value : rows;
  if (kMakesSums) {
    const uint before = kHalo ? (line.image * height.value + line.y) * width.value : 0;
    UNROLL for (uint i = 0; i < kRunRows; ++i) {
      if (row + i * apart >= end) continue;
      store4(kFloat32, sums, sums_index(split, plane_number, before + row + i * apart) + column, values[i]);
    }
    return;
  }
  const float factor = find_gain();
  const vec4 value_bias = load_or_zeros(true, bias, 0, column);
  const vec4 gate_bias = kGated ? load_or_zeros(true, bias, columns / 2, column) : vec4(0);
  Pixel pixels[kRunRows];
  vec4 shifts[kRunRows], residuals[kRunRows];
  UNROLL for (uint i = 0; i < kRunRows; ++i) {
    const uint number = min(row + i * apart, end - 1);
    pixels[i] = kHalo ? Pixel(plane, line.image, line.y, number) : find_pixel(plane, number);
    shifts[i] = load_shift(true, pixels[i], column);
    residuals[i] = is_in_result(pixels[i]) ? load_residuals(true, pixels[i], column) : vec4(0);
  }
  UNROLL for (uint i = 0; i < kRunRows; ++i) {
    if (row + i * apart >= end || !is_in_result(pixels[i])) continue;
    store_result(true, pixels[i], column, values[i] * factor + value_bias + shifts[i], gates[i] * factor + gate_bias,
                 residuals[i]);
  }
}
