// What every kind of executable does with the steps of a plan.
#pragma once

#include <variant>

#include "plan/plan.h"
#include "runtime/executable.h"

namespace headrace {

using Kernels = std::vector<std::unique_ptr<Kernel>>;

// Chooses a kernel for each step, gives it its scratch and packs the arena. The device must be locked.
Kernels prepare_kernels(Backend& backend, Plan& plan);
std::vector<std::string_view> names_of(std::span<const std::unique_ptr<Kernel>> kernels);
// A run must then wait for the device, to learn of an index that is out of range.
bool checks_indices(const Plan& plan);

// `addresses` are those of the plan's buffers.
void upload_numbers(Backend& backend, Queue queue, const Plan& plan, std::span<std::byte* const> addresses,
                    std::span<const std::variant<int64_t, double>> numbers);
void launch_step(const Step& step, const Kernel& kernel, std::span<std::byte* const> addresses, Queue queue);
// Times a step as the mean of `repeats` launches. Called inside Backend::submit.
StepTime time_step(Backend& backend, Queue queue, const Plan& plan, size_t index, const Kernel& kernel,
                   std::span<std::byte* const> addresses, int repeats);

}  // namespace headrace
