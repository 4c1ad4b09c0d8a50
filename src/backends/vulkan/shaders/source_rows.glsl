// A tensor of four axes with any strides, read in runs of four along the last.
layout(constant_id = 3) const uint kType = 0;
layout(constant_id = 4) const bool kAligned = false;

TABLE {
  uint run_count, width;
  Divisor runs_across, sizes[2];
  uvec4 strides;
  uvec2 factor_strides;
  float negative_slope;
};

struct Place {
  uvec3 row;
  uint column;
};

Place find_place(uint run) {
  const uint column = 4 * take(run, runs_across), z = take(run, sizes[1]), y = take(run, sizes[0]);
  return Place(uvec3(run, y, z), column);
}

// Columns past the last give zeros.
vec4 load_source(uint64_t x, Place at) {
  const uint index = at.row.x * strides.x + at.row.y * strides.y + at.row.z * strides.z + at.column * strides.w;
  vec4 values = vec4(0);
  if (kAligned) return at.column < width ? load4(kType, x, index) : values;
  UNROLL for (uint i = 0; i < 4; ++i) {
    if (at.column + i < width) values[i] = load(kType, x, index + i * strides.w);
  }
  return values;
}
