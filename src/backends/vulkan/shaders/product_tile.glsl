// A workgroup's tile of a product: its way from memory through registers to shared memory.
//
// A row of a or of b has kRowVectors of the depth in shared memory, and one more to spread the banks. There is no
// second stage, which would cost a core the room for another workgroup.
// A step's loads are issued just after a barrier and land just before the next, since a barrier may wait for them.
const uint kRowStride = kRowVectors + 1;
const uint kRowsAtOnce = kThreads / kRowVectors;
const uint kRowLoads = (kTileRows + kRowsAtOnce - 1) / kRowsAtOnce;
const uint kColumnLoads = (kTileColumns + kRowsAtOnce - 1) / kRowsAtOnce;
const uint kPadding = ~0u;

// The including shader defines these. A step's multiplying has three parts, of which only the first two read shared
// memory, so that the last can run while the next step's first waits for it.
uint column_of(uint slot);
uvec4 load_vector(uint64_t base, uint index);
void stash(uint index, uvec4 vector);
void begin_step(uint left_start, uint right_start);
void continue_step(uint left_start, uint right_start);
void end_step();

uint split, plane_number, first_row, first_column;
uvec2 plane;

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

// The row that this thread moves first. Eight lanes write at once, and rows that are four apart share no bank.
uint first_slot() {
  const uint quad = gl_LocalInvocationID.x / kRowVectors;
  return kRowVectors == 4 ? (quad & ~7u) | (quad & 1u) << 2 | (quad >> 1 & 3u) : quad;
}

#define OWN_VECTOR (gl_LocalInvocationID.x % kRowVectors)

uvec4 fetch(bool is_inside, uint64_t base, uint index) {
  uvec4 vector = uvec4(0);
  if (is_inside) vector = load_vector(base, index);
  return vector;
}

// Indices count vectors. Rows and columns past the end repeat the last, and are dropped by the epilogue.
uint column_starts[kColumnLoads];
uvec4 column_vectors[kColumnLoads];

void find_columns() {
  UNROLL for (uint i = 0; i < kColumnLoads; ++i) {
    const uint column = column_of(min(first_slot() + i * kRowsAtOnce, kTileColumns - 1));
    column_starts[i] = plane.x * b_by_plane.x + plane.y * b_by_plane.y + column * b_stride;
  }
}

bool has_column(uint i) { return (i + 1) * kRowsAtOnce <= kTileColumns || first_slot() + i * kRowsAtOnce < kTileColumns; }

void fetch_columns(bool is_inside, uint position) {
  UNROLL for (uint i = 0; i < kColumnLoads; ++i) {
    column_vectors[i] = fetch(is_inside && has_column(i), b, column_starts[i] + position);
  }
}

void stash_columns(uint start) {
  UNROLL for (uint i = 0; i < kColumnLoads; ++i) {
    if (has_column(i)) stash(start + (first_slot() + i * kRowsAtOnce) * kRowStride + OWN_VECTOR, column_vectors[i]);
  }
}

uint row_starts[kRowLoads], row_indices[kRowLoads], tap_start = 0, tap_end = 0;
uvec2 corners[kRowLoads];
uvec4 row_vectors[kRowLoads];

void fetch_step(uint position, uint end) {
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
    row_vectors[i] = fetch(position < end && (!kWindows || row_indices[i] != kPadding), a, row_indices[i] + (position - tap_start));
  }
  fetch_columns(position < end, position);
}

void stash_step() {
  UNROLL for (uint i = 0; i < kRowLoads; ++i) {
    const uint slot = first_slot() + i * kRowsAtOnce;
    if ((i + 1) * kRowsAtOnce <= kTileRows || slot < kTileRows) stash(slot * kRowStride + OWN_VECTOR, row_vectors[i]);
  }
  stash_columns(kTileRows * kRowStride);
}

void run_through_depth() {
  UNROLL for (uint i = 0; i < kRowLoads; ++i) {
    Pixel at = find_pixel(plane, min(first_row + first_slot() + i * kRowsAtOnce, rows - 1));
    if (kWindows) at = find_window(at);
    row_indices[i] = row_starts[i] = index_of(a_rows, at);
    corners[i] = uvec2(at.y, at.x);
  }
  find_columns();
  const uint begin = split * split_depth, end = min(depth, begin + split_depth), columns_start = kTileRows * kRowStride;
  fetch_step(begin + OWN_VECTOR, end);
  stash_step();
  barrier();
  fetch_step(begin + kRowVectors + OWN_VECTOR, end);
  begin_step(0, columns_start);
  [[dont_unroll]] for (uint first = begin; first < end; first += kRowVectors) {
    continue_step(0, columns_start);
    barrier();
    stash_step();
    barrier();
    fetch_step(first + 2 * kRowVectors + OWN_VECTOR, end);
    begin_step(0, columns_start);
    end_step();
  }
}
