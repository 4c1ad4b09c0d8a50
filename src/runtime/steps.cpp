#include "runtime/steps.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "plan/work.h"

namespace headrace {
namespace {

template <class T>
void store(const std::variant<int64_t, double>& number, std::byte* slot) {
  const T converted = std::visit([](auto value) { return static_cast<T>(value); }, number);
  std::memcpy(slot, &converted, sizeof converted);
}

std::byte* address_of(const View& view, std::span<std::byte* const> addresses) {
  return addresses[view.buffer] + view.offset_bytes;
}

bool takes_indices(const Step& step) { return std::holds_alternative<Gather>(step.op); }

std::string describe_operands(const Step& step) {
  std::string text = to_string(step.op).substr(name_of(step.op).size());
  for (size_t i = 0; i < std::min<size_t>(step.operands.size(), 5); ++i) {
    const auto& operand = step.operands[i];
    text += " " + (operand ? to_string(operand->layout.shape) : "_");
  }
  return text + " -> " + to_string(step.result.layout.type());
}

double seconds_for(Backend& backend, Queue queue, int repeats, const std::function<void(Queue)>& launch) {
  const auto launch_all = [&](Queue target) {
    for (int i = 0; i < repeats; ++i) launch(target);
  };
  launch(queue);
  // A recording keeps the host's launch time out of a short kernel's figure.
  const std::unique_ptr<Recording> recording = backend.capabilities().records ? backend.record(launch_all) : nullptr;
  if (recording) recording->replay(queue);
  backend.synchronize(queue);
  const auto start = std::chrono::steady_clock::now();
  recording ? recording->replay(queue) : launch_all(queue);
  backend.synchronize(queue);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

}  // namespace

Kernels prepare_kernels(Backend& backend, Plan& plan) {
  Kernels kernels;
  std::vector<std::optional<Layout>> layouts;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    layouts.clear();
    for (const auto& operand : step.operands) {
      layouts.push_back(operand ? std::optional(operand->layout) : std::nullopt);
    }
    kernels.push_back(backend.prepare({step.op, layouts, step.result.layout}));
    add_scratch(plan, i, kernels.back()->scratch_bytes());
  }
  assign_offsets(plan);
  return kernels;
}

std::vector<std::string_view> names_of(std::span<const std::unique_ptr<Kernel>> kernels) {
  std::vector<std::string_view> names;
  names.reserve(kernels.size());
  for (const auto& kernel : kernels) names.push_back(kernel->name());
  return names;
}

bool checks_indices(const Plan& plan) { return std::ranges::any_of(plan.steps, takes_indices); }

void upload_numbers(Backend& backend, Queue queue, const Plan& plan, std::span<std::byte* const> addresses,
                    std::span<const std::variant<int64_t, double>> numbers) {
  const auto buffer = std::ranges::find(plan.buffers, Buffer::Kind::kNumbers, &Buffer::kind);
  if (buffer == plan.buffers.end()) return;
  std::vector<std::byte> bytes(buffer->bytes);
  for (size_t i = 0; i < numbers.size(); ++i) {
    std::byte* slot = &bytes[i * kNumberSlotBytes];
    switch (plan.number_dtypes[i]) {
      case DType::kInt64: store<int64_t>(numbers[i], slot); break;
      case DType::kFloat64: store<double>(numbers[i], slot); break;
      default: store<float>(numbers[i], slot);
    }
  }
  backend.upload(queue, bytes, addresses[buffer - plan.buffers.begin()]);
}

void launch_step(const Step& step, const Kernel& kernel, std::span<std::byte* const> addresses, Queue queue) {
  std::vector<const void*> operands;
  operands.reserve(step.operands.size());
  for (const auto& operand : step.operands) operands.push_back(operand ? address_of(*operand, addresses) : nullptr);
  kernel.launch({queue, operands, address_of(step.result, addresses),
                 step.scratch == kNoBuffer ? nullptr : addresses[step.scratch]});
}

StepTime time_step(Backend& backend, Queue queue, const Plan& plan, size_t index, const Kernel& kernel,
                   std::span<std::byte* const> addresses, int repeats) {
  constexpr std::array<std::string_view, 4> kKinds{"product", "convolution", "attention", "other"};
  const Step& step = plan.steps[index];
  const auto launch = [&](Queue target) { launch_step(step, kernel, addresses, target); };
  // Repeats of a step that works in place change its result, which matters only where that could become an index.
  std::byte* const result = address_of(step.result, addresses);
  const bool is_in_place = std::ranges::any_of(
      step.operands, [&](const auto& operand) { return operand && address_of(*operand, addresses) == result; });
  std::vector<std::byte> before;
  if (is_in_place && std::ranges::any_of(std::span(plan.steps).subspan(index), takes_indices)) {
    before.resize(step.result.layout.span_bytes());
    backend.download(queue, result, before);
  }
  const double seconds = seconds_for(backend, queue, repeats, launch);
  if (!before.empty()) {
    backend.upload(queue, before, result);
    launch(queue);
  }

  const Work work = work_of(step);
  const bool has_operand = !step.operands.empty() && step.operands[0];
  return {.kernel = std::string(kernel.name()),
          .operands = describe_operands(step),
          .seconds = seconds,
          .kind = kKinds.at(static_cast<size_t>(work.kind)),
          .dtype = (has_operand ? *step.operands[0] : step.result).layout.dtype,
          .flops = 2 * work.multiply_adds,
          .bytes = work.bytes};
}

}  // namespace headrace
