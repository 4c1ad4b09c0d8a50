// pow and atan2 with C's special cases, for the type REAL, whose PI and `exponential` are defined.
REAL power(REAL a, REAL b) {
  if (b == 0 || a == 1) return 1;
  if (b == 1 || b == 2 || b == 3) return b == 1 ? a : b == 2 ? a * a : a * a * a;
  if (abs(a) == 1 && isinf(b)) return 1;
  const bool is_whole = floor(b) == b;
  if (a < 0 && !is_whole && !isinf(a)) return kNan;
  const REAL size = exponential(b * logarithm(abs(a)));
  return has_sign(a) && is_whole && floor(b / 2) * 2 != b ? -size : size;
}

REAL angle(REAL y, REAL x) {
  const REAL pi = PI;
  if (isnan(x) || isnan(y)) return kNan;
  const REAL acute = y == 0 ? 0 : isinf(x) && isinf(y) ? pi / 4 : x == 0 ? pi / 2 : arctangent(abs(y) / abs(x));
  return with_sign(has_sign(x) ? pi - acute : acute, y);
}
