// The functions that torch.cuda's pluggable allocator calls.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace headrace::spill {

// Their addresses: "allocate", "free", and the rest under the names of the allocator's setters.
std::map<std::string, uintptr_t> torch_callbacks();

// Call once the allocator is PyTorch's current one. False if `cudnn.benchmark` cannot work with this PyTorch.
bool support_cudnn_benchmark();

}  // namespace headrace::spill
