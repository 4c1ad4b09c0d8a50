// Chooses which values are stored whole, and in how many strips the rest are computed.
#pragma once

#include <span>

#include "split/survey.h"

namespace headrace::split {

// Tasks [begin, end). Each of their held values, and each group norm's statistics, takes one pass over the strips, in
// which whatever else it needs from the stage is computed anew.
struct Stage {
  size_t begin = 0, end = 0;
  int64_t strips = 1;  // With 1, the stage is a single task that runs as it is.
  int64_t working_bytes = 0;
};

// The quickest stages that by estimate stay within `capacity_bytes`, if any do.
std::optional<std::vector<Stage>> choose_stages(std::span<const Task> tasks, int64_t capacity_bytes);

}  // namespace headrace::split
