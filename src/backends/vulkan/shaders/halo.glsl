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

uint halo_indices[kHaloLoads];
uvec4 halo_vectors[kHaloLoads];

void fetch_halo(bool is_inside, uint position) {
  UNROLL for (uint i = 0; i < kHaloLoads; ++i) {
    halo_vectors[i] = uvec4(0);
    if (is_inside && halo_indices[i] != kPadding) halo_vectors[i] = load_vector(a, halo_indices[i] + position);
  }
}

void run_through_halos(Pixel corner) {
  const uint vector = THREAD % kRowVectors, taps = taps_x.value * taps_y.value;
  UNROLL for (uint i = 0; i < kHaloLoads; ++i) {
    const uint slot = first_slot() + i * kRowsAtOnce;
    Pixel at = find_window(corner);
    at.y += slot / kHaloLine;
    at.x += slot % kHaloLine;
    halo_indices[i] = slot < kHaloPixels && all(lessThan(uvec2(at.y, at.x), a_size)) ? index_of(a_rows, at) : kPadding;
  }
  find_columns();
  const uint begin = split * split_depth, end = min(channels, begin + split_depth);
  fetch_halo(begin + vector < end, begin + vector);
  fetch_columns(begin + vector < end, begin + vector);
  uint stage_start = 0;
  [[dont_unroll]] for (uint first = begin; first < end; first += kRowVectors) {
    barrier();
    UNROLL for (uint i = 0; i < kHaloLoads; ++i) {
      const uint slot = first_slot() + i * kRowsAtOnce;
      if (i + 1 < kHaloLoads || slot < kHaloPixels) stash(slot * kRowStride + vector, halo_vectors[i]);
    }
    const uint next = first + kRowVectors + vector;
    fetch_halo(next < end, next);
    uint x = 0, shift = 0;
    [[dont_unroll]] for (uint tap = 1; tap <= taps; ++tap) {
      if (kStages == 1 && tap > 1) barrier();
      stash_columns(kHaloPixels * kRowStride + stage_start);
      const uint position = tap < taps ? first + vector : next;
      fetch_columns(position < end, (tap < taps ? tap * channels : 0) + position);
      barrier();
      multiply((shift + x) * kRowStride, kHaloPixels * kRowStride + stage_start);
      if (kStages == 2) stage_start = kTileColumns * kRowStride - stage_start;
      if (++x == taps_x.value) {
        x = 0;
        shift += kHaloLine;
      }
    }
  }
}
