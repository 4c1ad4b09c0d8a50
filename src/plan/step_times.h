// Rough times of a plan on a nominal GPU. Only their ratios matter, and those differ little from card to card.
#pragma once

#include "plan/plan.h"

namespace headrace {

// When each step would start, in seconds, if none waited for a fetch; and last, when the run would end.
std::vector<double> estimate_start_times(const Plan& plan);

// One copy, in either direction.
double estimate_link_seconds(int64_t bytes);

// The whole run with its waits, given those times.
double estimate_seconds(const Plan& plan, std::span<const double> start_times);

}  // namespace headrace
