// The back end for the host's processor.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace headrace {

std::unique_ptr<Backend> make_cpu_backend();

}  // namespace headrace
