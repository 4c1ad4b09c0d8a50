// What a step of a plan has to compute and to move.
#pragma once

#include "plan/plan.h"

namespace headrace {

struct Work {
  enum class Kind : uint8_t { kProduct, kConvolution, kAttention, kOther };
  Kind kind = Kind::kOther;
  // By the op's definition, less what a causal mask or a folded upsampling saves. Zero for kOther.
  int64_t multiply_adds = 0;
  int64_t bytes = 0;  // Of reading each operand and writing the result once.
};

Work work_of(const Step& step);

}  // namespace headrace
