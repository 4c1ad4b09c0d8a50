// Elements of every dtype, as float32 or as int64. None of this needs the device to have float64.
float narrow_double(uvec2 bits) {
  const uint sign_bit = bits.y & 0x80000000u;
  const int exponent = int(bits.y >> 20 & 0x7ffu) - 1023 + 127;
  const uint64_t fraction = pack64(bits) & 0xffffffffffffful;
  if (exponent == 1151 && fraction != 0) return kNan;
  if (exponent >= 255 || exponent < -24) return uintBitsToFloat(sign_bit | (exponent > 0 ? 0x7f800000u : 0u));
  const uint dropped = uint(30 - min(exponent, 1));
  const uint64_t whole = fraction | 1ul << 52;
  const uint rounded = uint((whole + (1ul << (dropped - 1)) - 1 + (whole >> dropped & 1)) >> dropped);
  return uintBitsToFloat(sign_bit | ((uint(max(exponent, 1) - 1) << 23) + rounded));
}

uvec2 widen_to_double(float x) {
  const uint bits = floatBitsToUint(x), size = bits & 0x7fffffffu;
  const int lift = size < 0x800000u ? 23 - findMSB(size) : 0;
  const int bias = size >= 0x7f800000u ? 2047 - 255 : 1023 - 127 - lift;
  const uint64_t wide = size == 0 ? 0 : (uint64_t(size << lift) << 29) + (uint64_t(bias) << 52);
  return unpack32(wide) | uvec2(0, bits & 0x80000000u);
}

float widen_float8(uint type, uint bits) {
  if (type == kFloat8E5M2) return widen(kFloat16, bits << 8).x;
  const uint size = bits & 0x7fu;
  const float x = size == 0x7fu ? kNan : size < 8 ? size / 512.0 : uintBitsToFloat((size << 20) + (120u << 23));
  return with_sign(x, uintBitsToFloat(bits << 24));
}

bool is_integer(uint type) { return type >= kInt64 && type <= kInt8; }

int64_t load_integer(uint type, uint64_t base, uint index) {
  if (type == kInt64) return int64_t(pack64(AT64(base, index)));
  if (type == kInt32) return int(AT32(base, index));
  const int byte = int(uint(AT8(base, index)));
  return type == kInt8 ? bitfieldExtract(byte, 0, 8) : byte;
}

void store_integer(uint type, uint64_t base, uint index, int64_t x) {
  if (type == kInt64) AT64(base, index) = unpack32(uint64_t(x));
  else if (type == kInt32) AT32(base, index) = uint(x);
  else AT8(base, index) = uint8_t(type == kBool ? uint(x != 0) : uint(x));
}

float load_as_float(uint type, uint64_t base, uint index) {
  if (type <= kBFloat16) return load(type, base, index);
  if (type == kFloat64) return narrow_double(AT64(base, index));
  return is_integer(type) ? float(load_integer(type, base, index)) : widen_float8(type, uint(AT8(base, index)));
}

void store_float(uint type, uint64_t base, uint index, float x) {
  if (type <= kBFloat16) store(type, base, index, x);
  else if (type == kFloat64) AT64(base, index) = widen_to_double(x);
  else store_integer(type, base, index, type == kBool ? int64_t(x != 0) : int64_t(x));
}
