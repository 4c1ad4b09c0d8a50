// Moves 1, 2, 4, 8 or 16 aligned bytes.
void move_word(uint bytes, uint64_t from, uint64_t to) {
  if (bytes == 16) Bits128(to).value = Bits128(from).value;
  else if (bytes == 8) Bits64(to).value = Bits64(from).value;
  else if (bytes == 4) Bits32(to).value = Bits32(from).value;
  else if (bytes == 2) Bits16(to).value = Bits16(from).value;
  else Bits8(to).value = Bits8(from).value;
}
