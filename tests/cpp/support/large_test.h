// Tests on tensors of more than 2^31 elements, which no reference could go through.
#pragma once

#include "support/op_test.h"

namespace headrace::testing {

class LargeTest : public OpTest {
 protected:
  // Operand 0 is one period of a tensor that repeats along `axis`, before which every size is 1. The op runs on enough
  // periods to take that operand or the result past 2^31 elements, in place if it can. The reference runs on three,
  // which stand for the first, any inner and the last period, and sampled periods are compared with those.
  // `op_for` gives the op for that many periods. Skips if memory is short.
  void check_periodic(const std::function<Op(int64_t periods)>& op_for, const Operands& operands, size_t axis,
                      std::optional<double> tolerance = {}) const;
  void check_periodic(const Op& op, const Operands& operands, size_t axis, std::optional<double> tolerance = {}) const;
};

}  // namespace headrace::testing
