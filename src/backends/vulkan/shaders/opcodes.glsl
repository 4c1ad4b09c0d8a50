// As in ops/elementwise.h.
const uint kConstant = 0, kNeg = 1, kAbs = 2, kRelu = 3, kNot = 4, kAdd = 5, kSub = 6, kMul = 7, kMin = 8, kMax = 9,
           kEqual = 10, kNotEqual = 11, kLess = 12, kLessEqual = 13, kAnd = 14, kOr = 15, kBitAnd = 16, kBitOr = 17,
           kBitXor = 18, kShiftLeft = 19, kShiftRight = 20, kSelect = 21, kDiv = 22, kPow = 23, kLeakyRelu = 24,
           kAtan2 = 25, kExp = 26, kLog = 27, kSqrt = 28, kRsqrt = 29, kSin = 30, kCos = 31, kTanh = 32, kErf = 33,
           kSigmoid = 34, kSilu = 35, kGelu = 36, kGeluTanh = 37, kFloor = 38, kCeil = 39, kRound = 40, kAtan = 41,
           kSoftplus = 42, kRoundToFloat16 = 43, kRoundToBFloat16 = 44;

ARGUMENTS(uint64_t addresses[9]; uint operand_count; uint instruction_count;);

// The opcodes that mean the same on scalars of every domain.
#define SHARED_CASES(T) \
  case kNeg: return -a; \
  case kAbs: return abs(a); \
  case kRelu: return a < 0 ? T(0) : a; \
  case kNot: return T(a == 0); \
  case kAdd: return a + b; \
  case kSub: return a - b; \
  case kMul: return a * b; \
  case kMin: return a < b || a != a ? a : b; \
  case kMax: return a > b || a != a ? a : b; \
  case kEqual: return T(a == b); \
  case kNotEqual: return T(a != b); \
  case kLess: return T(a < b); \
  case kLessEqual: return T(a <= b); \
  case kAnd: return T(a != 0 && b != 0); \
  case kOr: return T(a != 0 || b != 0);
