// How much more memory this process can use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace headrace::os {

enum class Swap { kIncluded, kExcluded };

// The least of what the machine has available and what each enclosing control group, and the process's own limit on
// data, leave. Page cache counts as free. `root` is the folder that holds proc/ and sys/.
int64_t available_memory_bytes(const std::filesystem::path& root = "/", Swap swap = Swap::kIncluded);

}  // namespace headrace::os
