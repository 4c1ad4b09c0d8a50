// The back end for the host's processor.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace headrace {

std::unique_ptr<Backend> make_cpu_backend();
// Sets how many threads serve the calling one, and returns how many did.
int swap_cpu_thread_count(int count);

}  // namespace headrace
