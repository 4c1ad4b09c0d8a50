// float32 functions to a few ulps. Vulkan promises its own sin, cos and atan only to 2^-11, and log poorly near 1.
#define EACH4(f, a) vec4(f((a).x), f((a).y), f((a).z), f((a).w))

const float kPi = 3.14159265358979;

bool has_sign(float x) { return floatBitsToInt(x) < 0; }
float with_sign(float x, float source) {
  return uintBitsToFloat(floatBitsToUint(abs(x)) | (floatBitsToUint(source) & 0x80000000u));
}

float upper_bits(float x) { return uintBitsToFloat(floatBitsToUint(x) & 0xfffff000u); }

// Rounded as IEEE 754 has it, so that floor(6 / 3) is 2. The remainder is exact without a fused multiply-add.
float divide(float a, float b) {
  precise const float q = a / b;
  precise const float q1 = upper_bits(q), q2 = q - q1, b1 = upper_bits(b), b2 = b - b1;
  precise const float remainder = (((a - q1 * b1) - q1 * b2) - q2 * b1) - q2 * b2;
  precise const float mended = q + remainder / b;
  return isnan(mended) || isinf(mended) || remainder == 0 || abs(a) < 1e-30 ? q : mended;
}

// log((1 + s) / (1 - s)) for |s| <= 1/3.
float log_of_ratio(float s) {
  float sum = 0;
  UNROLL for (int k = 15; k >= 1; k -= 2) sum = sum * (s * s) + 2.0 / k;
  return sum * s;
}

float logarithm(float x) {
  if (isnan(x) || x < 0) return kNan;
  return x > 0.5 && x < 2 ? log_of_ratio((x - 1) / (x + 1)) : log(x);
}

float softplus(float x) {
  const float u = exp(-abs(x));
  return (x < 0 ? 0 : x) + log_of_ratio(u / (2 + u));
}

// The bits of 1 / (2 pi), after 32 zeros.
const uint kTurnsPerRadian[7] = {0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u};

// sin(x + quarters * pi / 2)
float turned_sine(float x, int quarters) {
  precise float r;
  if (abs(x) < 8192) {  // Cody and Waite: the first two products are exact.
    const float k = roundEven(x * (2 / kPi));
    r = ((x - k * 1.5703125) - k * 4.837512969970703125e-4) - k * 7.54978995489188216e-8;
    quarters += int(k);
  } else {  // Payne and Hanek: whole turns overflow the product.
    const uint bits = floatBitsToUint(x), first = min(bits >> 23 & 0xffu, 254u) - 118u, word = first / 32, bit = first % 32;
    const uint64_t window = pack64(uvec2(kTurnsPerRadian[word + 1], kTurnsPerRadian[word])) << bit |
                            uint64_t(kTurnsPerRadian[word + 2]) >> (32 - bit);
    uint64_t turns = window * uint64_t(bits & 0x7fffffu | 0x800000u);
    if (x < 0) turns = -turns;
    quarters += int((turns + (1ul << 61)) >> 62);
    r = isnan(x) || isinf(x) ? kNan : float(int(turns >> 30)) * (kPi / 2 / 4294967296.0);
  }
  const float z = r * r;
  const float y = (quarters & 1) == 0
                      ? r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))))
                      : 1 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320 - z * (1.0 / 3628800)))));
  return (quarters & 2) == 0 ? y : -y;
}

float sine(float x) { return turned_sine(x, 0); }
float cosine(float x) { return turned_sine(x, 1); }

float arctangent(float x) {
  const float a = abs(x);
  const float offset = a > 2.4142135 ? kPi / 2 : a > 0.41421356 ? kPi / 4 : 0;
  const float r = a > 2.4142135 ? -1 / a : a > 0.41421356 ? (a - 1) / (a + 1) : a;
  float sum = 0;
  UNROLL for (int k = 17; k >= 1; k -= 2) sum = 1.0 / k - sum * (r * r);
  return with_sign(offset + sum * r, x);
}

float hyperbolic_tangent(float x) {
  const float z = x * x;
  if (abs(x) < 0.25) return x + x * z * (-1.0 / 3 + z * (2.0 / 15 + z * (-17.0 / 315 + z * (62.0 / 2835))));
  return with_sign(1 - 2 / (exp(2 * abs(x)) + 1), x);
}

// erfc(|x|), within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
float error_tail(float x) {
  const float t = 1 / (1 + 0.3275911 * abs(x));
  return t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))) * exp(-x * x);
}

float error_function(float x) {
  const float z = x * x;
  if (abs(x) >= 0.5) return with_sign(1 - error_tail(x), x);
  return 1.1283791671 * x * (1 + z * (-1.0 / 3 + z * (0.1 + z * (-1.0 / 42 + z * (1.0 / 216 - z * (1.0 / 1320))))));
}

float sigmoid(float x) { return 1 / (1 + exp(-x)); }
float relu(float x) { return x < 0 ? 0 : x; }
float silu(float x) { return x * sigmoid(x); }
float gelu_tanh(float x) { return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }
float gelu(float x) {
  const float tail = 0.5 * error_tail(0.70710678119 * x);
  return x * (x < 0 ? tail : 1 - tail);
}

// `activation` is as in ops/op_base.h.
float activate(uint activation, float x) {
  return activation == 0 ? x : activation == 1 ? relu(x) : activation == 2 ? silu(x) : activation == 3 ? gelu(x) : gelu_tanh(x);
}

vec4 activate(uint activation, vec4 x) {
  UNROLL for (uint i = 0; i < 4; ++i) x[i] = activate(activation, x[i]);
  return x;
}
