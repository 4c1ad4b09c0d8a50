// The float64 functions, which GLSL lacks, by plain series. Models use them on small tensors such as rotary angles.
const double kPiDouble = 3.141592653589793lf, kLogOf2 = 0.6931471805599453lf;

bool has_sign(double x) { return int(unpackDouble2x32(x).y) < 0; }
double with_sign(double x, double source) {
  const uvec2 bits = unpackDouble2x32(abs(x));
  return packDouble2x32(uvec2(bits.x, bits.y | (has_sign(source) ? 0x80000000u : 0u)));
}

double power_of_two(int exponent) { return packDouble2x32(uvec2(0, uint(exponent + 1023) << 20)); }

double exponential(double x) {
  if (isnan(x)) return x;
  x = clamp(x, -750.0lf, 710.0lf);
  const int k = int(roundEven(x / kLogOf2));
  precise const double r = (x - k * 6.93147180369123816490e-01lf) - k * 1.90821492927058770002e-10lf;
  double sum = 1;
  for (int n = 14; n >= 1; --n) sum = 1 + sum * r / n;
  precise const double scaled = sum * power_of_two(k / 2) * power_of_two(k - k / 2);
  return scaled;
}

// log((1 + s) / (1 - s)) for |s| <= 1/3.
double log_of_ratio(double s) {
  double sum = 0;
  for (int k = 35; k >= 1; k -= 2) sum = sum * (s * s) + 2.0lf / k;
  return sum * s;
}

double logarithm(double x) {
  if (isnan(x) || x < 0) return kNan;
  if (x == 0 || isinf(x)) return x == 0 ? -kInfinity : kInfinity;
  const int exponent = int(unpackDouble2x32(x * 0.70710678lf).y >> 20) - 1022;
  const double m = x * power_of_two(-exponent / 2) * power_of_two(exponent / 2 - exponent);
  return exponent * kLogOf2 + log_of_ratio((m - 1) / (m + 1));
}

// The first three parts of pi / 2 have 22 bits, so the reduction is exact up to 3e9.
double turned_sine(double x, int quarters) {
  const double k = roundEven(x * (2 / kPiDouble));
  precise const double r = (((x - k * 1.570796012878418lf) - k * 3.139164164167596e-07lf) - k * 6.223371969669989e-14lf) - k * 2.0222662487959506e-21lf;
  quarters += int(k - 4 * floor(k / 4));
  double sum = 1;
  for (int n = 19 - (quarters & 1); n > 1; n -= 2) sum = 1 - sum * r * r / (n * (n - 1));
  if ((quarters & 1) == 0) sum *= r;
  return (quarters & 2) == 0 ? sum : -sum;
}

double arctangent(double x) {
  const double a = abs(x);
  const double offset = a > 2.4142135lf ? kPiDouble / 2 : a > 0.41421356lf ? kPiDouble / 4 : 0;
  const double r = a > 2.4142135lf ? -1 / a : a > 0.41421356lf ? (a - 1) / (a + 1) : a;
  double sum = 0;
  for (int k = 41; k >= 1; k -= 2) sum = 1.0lf / k - sum * (r * r);
  return with_sign(offset + sum * r, x);
}

double hyperbolic_tangent(double x) {
  if (abs(x) < 1e-3lf) return x * (1 + x * x * (-1.0lf / 3 + x * x * (2.0lf / 15)));
  return with_sign(1 - 2 / (exponential(2 * abs(x)) + 1), x);
}

// The series of erf(x) exp(x^2), all of whose terms have one sign.
double error_function(double x) {
  if (abs(x) > 6) return with_sign(1.0lf, x);
  double sum = 0;
  for (int n = 241; n > 1; n -= 2) sum = 1 + sum * 2 * x * x / n;
  return 1.1283791670955126lf * x * sum * exponential(-x * x);
}
