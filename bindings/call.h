// The arguments and timings of a run, as they cross from Python and back.
#pragma once

#include <tuple>

#include "bindings.h"
#include "runtime/executable.h"

namespace headrace {

using Addresses = std::vector<uintptr_t>;

inline std::vector<void*> to_pointers(const Addresses& addresses) {
  std::vector<void*> pointers;
  pointers.reserve(addresses.size());
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch hands addresses over as integers.
  for (const uintptr_t address : addresses) pointers.push_back(reinterpret_cast<void*>(address));
  return pointers;
}

struct Call {
  std::vector<void*> inputs, outputs;
  std::vector<Scalar> numbers;
  uintptr_t stream;

  Call(const Addresses& inputs, const Addresses& outputs, std::vector<Scalar> numbers, uintptr_t stream)
      : inputs(to_pointers(inputs)), outputs(to_pointers(outputs)), numbers(std::move(numbers)), stream(stream) {}
  RunArguments arguments() const { return {inputs, outputs, numbers, {stream}, interrupt_poll()}; }
};

inline auto to_rows(const std::vector<StepTime>& times) {
  std::vector<std::tuple<std::string, std::string, double, std::string, std::string, int64_t, int64_t>> rows;
  rows.reserve(times.size());
  for (const StepTime& time : times)
    rows.emplace_back(time.kernel, time.operands, time.seconds, time.kind, name_of(time.dtype), time.flops, time.bytes);
  return rows;
}

}  // namespace headrace
