// The power of two that brings a tensor's largest magnitude to between 2^12 and 2^13, so that float16 holds it, and
// sums of four of its elements. The first workgroup leaves the inverse for the product. Without peaks it is 1.
float find_scale(uint64_t peaks, uint peak_count, uint64_t inverse) {
  if (peaks == 0) return 1;
  float peak = 0;
  for (uint i = THREAD; i < peak_count; i += kThreads) peak = max(peak, load(kFloat32, peaks, i));
  peak = team_max(peak);
  const int exponent = peak == 0 ? 0 : max(int(floatBitsToUint(peak) >> 23) - 127 - 12, -120);
  if (GROUP == 0 && THREAD == 0) AT32(inverse, 0) = uint(127 + exponent) << 23;
  return uintBitsToFloat(uint(127 - exponent) << 23);
}
