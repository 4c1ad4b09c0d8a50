// An implicit matrix product, as kernels/product.h describes it, and its epilogue.
#include "math.glsl"

layout(constant_id = 2) const uint kType = 0;         // Of the result, and of all that the epilogue reads.
layout(constant_id = 3) const uint kOperandType = 0;  // Of a and b.
layout(constant_id = 4) const uint kActivation = 0;
layout(constant_id = 5) const bool kGated = false;
layout(constant_id = 6) const bool kWindows = false;  // Otherwise a row is one pixel, with one tap.

ARGUMENTS(uint64_t result; uint64_t a; uint64_t b; uint64_t bias; uint64_t shift; uint64_t residual; uint64_t addend;
          uint64_t sums; uint64_t a_scale; uint64_t b_scale;);

// Where the rows of a tensor lie.
struct Rows {
  uint start;
  uvec2 by_plane;
  uint by_image, by_y, by_x;
};

TABLE {
  uint rows, columns, channels, depth;  // Columns are a gate's pairs counted twice.
  uint plane_count, splits, split_depth, sums_width;
  uint tiles_down, tiles_across, groups, inner_planes;
  Divisor width, height, taps_x, taps_y;
  uvec2 a_size, stride, dilation, pad, plane_pad;  // y, then x.
  uint phases, crop, result_width;
  uint b_stride;
  uvec2 b_by_plane;
  uint shift_stride;
  float gain, scale;
  Rows a_rows, result_rows, residual_rows, addend_rows;
};

struct Pixel {
  uvec2 plane;
  uint image, y, x;
};

uvec2 find_plane(uint number) { return uvec2(number / inner_planes, number % inner_planes); }

Pixel find_pixel(uvec2 plane, uint row) {
  if (!kWindows) return Pixel(plane, 0, 0, row);
  const uint x = take(row, width), y = take(row, height);
  return Pixel(plane, row, y, x);
}

uint index_of(Rows tensor, Pixel at) {
  return tensor.start + at.plane.x * tensor.by_plane.x + at.plane.y * tensor.by_plane.y + at.image * tensor.by_image +
         at.y * tensor.by_y + at.x * tensor.by_x;
}

// The first pixel of a that a window reads. Coordinates before the image wrap around, and so fail the same test.
Pixel find_window(Pixel at) {
  const uvec2 corner = uvec2(at.y, at.x) * stride - pad + at.plane * plane_pad;
  return Pixel(at.plane, at.image, corner.x, corner.y);
}

// How far a tap lies from its window's first pixel.
Pixel find_tap(uint tap) {
  const uint x = take(tap, taps_x), y = take(tap, taps_y);
  return Pixel(uvec2(0), tap, y * dilation.x, x * dilation.y);
}

// A transposed convolution crops some phases of its first and last windows.
bool is_in_result(Pixel at) { return !kWindows || at.x * phases + at.plane.y - crop < result_width; }

uint result_columns() { return kGated ? columns / 2 : columns; }

// What undoes the scaling of the operands.
float find_gain() {
  return gain * (a_scale != 0 ? load(kFloat32, a_scale, 0) : 1) * (b_scale != 0 ? load(kFloat32, b_scale, 0) : 1);
}

uint sums_index(uint split, uint plane, uint row) { return ((split * plane_count + plane) * rows + row) * sums_width; }

vec4 load_or_zeros(bool aligned, uint64_t tensor, uint index, uint column) {
  return tensor != 0 ? load_run(kType, aligned, tensor, index + column, result_columns() - column) : vec4(0);
}

// What the epilogue adds before and after the activation.
vec4 load_shift(bool aligned, Pixel at, uint column) {
  return kWindows ? load_or_zeros(aligned, shift, at.image * shift_stride, column) : vec4(0);
}

vec4 load_residuals(bool aligned, Pixel at, uint column) {
  const vec4 first = load_or_zeros(aligned, residual, index_of(residual_rows, at), column);
  return kWindows && kType == kFloat32 ? first + load_or_zeros(aligned, addend, index_of(addend_rows, at), column) : first;
}

void store_result(bool aligned, Pixel at, uint column, vec4 value, vec4 gate, vec4 residuals) {
  value = (kGated ? value * activate(kActivation, gate) : activate(kActivation, value)) + residuals;
  store_run(kType, aligned, result, index_of(result_rows, at) + column, result_columns() - column, value * scale);
}

// The whole epilogue, for kernels that make few results.
void finish(bool aligned, Pixel at, uint column, vec4 value, vec4 gate) {
  if (!is_in_result(at)) return;
  const float factor = find_gain();
  value = value * factor + load_or_zeros(aligned, bias, 0, column) + load_shift(aligned, at, column);
  if (kGated) gate = gate * factor + load_or_zeros(aligned, bias, columns / 2, column);
  store_result(aligned, at, column, value, gate, load_residuals(aligned, at, column));
}
