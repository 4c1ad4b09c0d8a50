// The running process, and the processor under it.
#pragma once

#include <string>

namespace headrace::os {

std::string processor_name();

// Has `prepare` called before every later fork.
void call_before_forks(void (*prepare)());
// Has `start` called in the child of every later fork.
void call_in_forked_children(void (*start)());

}  // namespace headrace::os
