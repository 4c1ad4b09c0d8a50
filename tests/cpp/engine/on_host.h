// Runs float32 graphs on devices whose kernels can read ordinary memory.
#pragma once

#include "runtime/executable.h"
#include "support/run.h"

namespace headrace::testing {

constexpr double kFidelityBound = 1e-4;

std::vector<std::byte> bytes_of(const HostTensor& tensor);

// Fails the test unless the results are within the fidelity bound of `expected`.
void run_on_host(Executable& executable, const GraphCase& graph_case, std::span<const void* const> inputs,
                 const std::vector<HostTensor>& expected, std::function<void()> poll = {});

}  // namespace headrace::testing
