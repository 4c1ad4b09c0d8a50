// The way out for a tile's results, in runs of four columns. Loads are apart from stores, so that many can come first:
// the result may lie on the residual, so a compiler may not move them past the stores itself.

// A row of the product.
struct Row {
  Pixel at;
  uint number;
  bool exists;
};

Row find_row(uint number) { return Row(find_pixel(plane, min(number, rows - 1)), number, number < rows); }

bool has_run(Row row, uint column) {
  return row.exists && column < result_columns() && (kMakesSums || is_in_result(row.at));
}

// The biases of the values and of the gates.
mat2x4 load_biases(uint column) {
  if (kMakesSums || column >= result_columns()) return mat2x4(0);
  return mat2x4(load_or_zeros(true, bias, 0, column), kGated ? load_or_zeros(true, bias, columns / 2, column) : vec4(0));
}

bool has_residuals() { return !kMakesSums && (residual != 0 || (kWindows && kType == kFloat32 && addend != 0)); }

// As they lie in memory, which takes half the registers in 16 bits.
uvec4 fetch_residuals(Row row, uint column) {
  if (!has_run(row, column)) return uvec4(0);
  if (kType == kFloat32) return floatBitsToUint(load_residuals(true, row.at, column));
  return uvec4(Bits64(residual + uint64_t(index_of(residual_rows, row.at) + column) * 2).value, 0, 0);
}

// With a halo, the shift is among the biases.
void put_run(Row row, uint column, vec4 value, vec4 gate, float factor, mat2x4 biases, uvec4 residuals) {
  if (!has_run(row, column)) return;
  if (kMakesSums) {
    store4(kFloat32, sums, sums_index(split, plane_number, row.number) + column, value);
    return;
  }
  value = value * factor + biases[0];
  if (kWindows && !kHalo) value += load_shift(true, row.at, column);
  store_result(true, row.at, column, value, gate * factor + biases[1],
               kType == kFloat32 ? uintBitsToFloat(residuals) : vec4(widen(kType, residuals.x), widen(kType, residuals.y)));
}
