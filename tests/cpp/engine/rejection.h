// For tests that spoil a plan, to show that the checker notices.
#pragma once

#include <gmock/gmock.h>

#include "core/error.h"
#include "plan/plan.h"

namespace headrace::testing {

inline void expect_rejected(const Plan& plan, const std::string& problem) {
  EXPECT_THAT([&] { check_plan(plan); }, ::testing::ThrowsMessage<InternalError>(::testing::HasSubstr(problem)));
}

}  // namespace headrace::testing
