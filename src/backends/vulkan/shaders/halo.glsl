// A convolution's tile as a rectangle of pixels, 16 wide. For up to 3 x 3 taps with no stride or dilation, all that the
// rectangle reads of some channels is fetched once, and each tap multiplies a shifted view of it. A split takes
// `split_depth` vectors of the channels.
const uint kLine = 16, kHaloLine = kLine + 2, kLines = kTileRows / kLine, kHaloPixels = (kLines + 2) * kHaloLine;
const uint kHaloLoads = (kHaloPixels + kRowsAtOnce - 1) / kRowsAtOnce;

Pixel find_corner() {
  uint image = first_row / kTileRows;
  const uint x = take(image, (width.value + kLine - 1) / kLine), y = take(image, (height.value + kLines - 1) / kLines);
  return Pixel(plane, image, y * kLines, x * kLine);
}

Row find_row(Pixel corner, uint line, uint place) {
  const Pixel at = Pixel(plane, corner.image, corner.y + line, corner.x + place);
  return Row(at, (at.image * height.value + at.y) * width.value + at.x, at.y < height.value && at.x < width.value);
}

uint halo_indices[kHaloLoads];
uvec4 halo_vectors[kHaloLoads];

void fetch_halo(uint position, uint end) {
  UNROLL for (uint i = 0; i < kHaloLoads; ++i) {
    halo_vectors[i] = fetch(position < end && halo_indices[i] != kPadding, a, halo_indices[i] + position);
  }
}

void stash_halo() {
  UNROLL for (uint i = 0; i < kHaloLoads; ++i) {
    const uint slot = first_slot() + i * kRowsAtOnce;
    if (i + 1 < kHaloLoads || slot < kHaloPixels) stash(slot * kRowStride + OWN_VECTOR, halo_vectors[i]);
  }
}

void run_through_halos(Pixel corner) {
  UNROLL for (uint i = 0; i < kHaloLoads; ++i) {
    const uint slot = first_slot() + i * kRowsAtOnce;
    Pixel at = find_window(corner);
    at.y += slot / kHaloLine;
    at.x += slot % kHaloLine;
    halo_indices[i] = slot < kHaloPixels && all(lessThan(uvec2(at.y, at.x), a_size)) ? index_of(a_rows, at) : kPadding;
  }
  find_columns();
  const uint taps = taps_x.value * taps_y.value, columns_start = kHaloPixels * kRowStride;
  const uint begin = split * split_depth, end = min(channels, begin + split_depth);
  fetch_halo(begin + OWN_VECTOR, end);
  fetch_columns(begin + OWN_VECTOR < end, begin + OWN_VECTOR);
  stash_halo();
  stash_columns(columns_start);
  barrier();
  fetch_columns(begin + OWN_VECTOR < end, channels + begin + OWN_VECTOR);
  begin_step(0, columns_start);
  [[dont_unroll]] for (uint first = begin; first < end; first += kRowVectors) {
    const uint own = first + OWN_VECTOR;
    uint shift = 0, x = 0;
    fetch_halo(own + kRowVectors, end);
    // Tap `next` is stashed while the one before it is multiplied, and the one after it is fetched.
    [[dont_unroll]] for (uint next = 1; next <= taps; ++next) {
      continue_step(shift * kRowStride, columns_start);
      barrier();
      if (next == taps) stash_halo();
      stash_columns(columns_start);
      barrier();
      const bool wraps = next + 1 >= taps;
      const uint position = wraps ? own + kRowVectors : own;
      fetch_columns(position < end, (wraps ? next + 1 - taps : next + 1) * channels + position);
      x = x + 1 == taps_x.value ? 0 : x + 1;
      shift = next == taps ? 0 : x == 0 ? shift + kHaloLine + 1 - taps_x.value : shift + 1;
      begin_step(shift * kRowStride, columns_start);
      end_step();
    }
  }
}
