// Working memory on the host.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace headrace::cpu {

// Its base never changes, and shrinking it hands pages back to the system.
std::unique_ptr<Arena> make_arena();

}  // namespace headrace::cpu
