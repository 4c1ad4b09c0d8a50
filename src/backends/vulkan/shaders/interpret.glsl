// Runs an Elementwise program. The including shader defines VALUE, RUN, load_operand, store_result and apply.
// One pipeline serves every program: all threads take the same branches, and the op is memory-bound.
void main() {
  if (ITEM >= item_count) return;
  find_place(ITEM, RUN);
  VALUE registers[24], last = VALUE(0);
  [[dont_unroll]] for (uint i = 0; i < operand_count; ++i) registers[i] = last = load_operand(1 + i);
  [[dont_unroll]] for (uint i = 0; i < instruction_count; ++i) {
    const uvec4 code = uvec4(program[i].x) >> uvec4(0, 8, 16, 24) & 0xffu;
    const uint newest = operand_count + i - 1;
    if (code.x == kConstant) {
      last = VALUE(uintBitsToFloat(program[i].y));
    } else {
      const VALUE a = code.y == newest ? last : registers[code.y], b = code.z == newest ? last : registers[code.z];
      last = code.x == kSelect ? choose(a, b, registers[code.w]) : apply(code.x, a, b);
    }
    if (i + 1 < instruction_count) registers[newest + 1] = last;
  }
  store_result(last);
}
