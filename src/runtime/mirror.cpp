#include "runtime/mirror.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <string_view>
#include <utility>

namespace headrace {
namespace {

// Biases, norms and small buffers are compared whole. Each sample of a larger weight is a miss in the cache.
constexpr size_t kWholeBytes = 8 << 10;
constexpr size_t kSamples = 64;
// Allocating takes a driver as long as a small run does. More than this is not kept, as no budget counts it then.
constexpr int64_t kLargestKeptArgumentBytes = 16 << 20;

uint64_t sampled_digest(std::span<const std::byte> memory) {
  const auto digest = [](const void* start, size_t bytes) {
    return std::hash<std::string_view>()({static_cast<const char*>(start), bytes});
  };
  if (memory.size() <= kWholeBytes) return digest(memory.data(), memory.size());
  std::array<uint64_t, kSamples> words{};
  const size_t apart = memory.size() / kSamples;
  for (size_t i = 0; i < kSamples; ++i) {
    // Evenly spaced samples would all fall in one column of a matrix.
    const size_t jitter = (i * 0x9E3779B97F4A7C15 >> 20) % (apart - sizeof(uint64_t));
    std::memcpy(&words[i], &memory[i * apart + jitter], sizeof(uint64_t));
  }
  return digest(words.data(), sizeof words);
}

template <class Visit>
void for_each_input(const Graph& graph, const Visit& visit) {
  for (Value value = 0; value < graph.size(); ++value) {
    if (const auto* input = graph[value].as<Input>()) visit(*input);
  }
}

constexpr int64_t kTaps = 9;

std::optional<TensorType> turned_type(const Input& input) {
  const Layout& layout = input.layout;
  const bool turns = input.stable && layout.rank() == 4 && layout.shape[2] == 3 && layout.shape[3] == 3 &&
                     is_compute_float(layout.dtype) && layout.strides == row_major_strides(layout.shape);
  return turns ? std::optional(layout.type()) : std::nullopt;
}

// [out, channels, taps] -> [out, taps, channels]
template <size_t kBytes>
void turn(std::span<const std::byte> from, size_t channels, std::byte* to) {
  for (size_t start = 0; start < from.size(); start += channels * kTaps * kBytes) {
    for (size_t channel = 0; channel < channels; ++channel) {
      for (size_t tap = 0; tap < kTaps; ++tap) {
        std::memcpy(to + start + (tap * channels + channel) * kBytes, &from[start + (channel * kTaps + tap) * kBytes],
                    kBytes);
      }
    }
  }
}

int64_t padded(int64_t bytes) { return round_up(bytes, kBufferAlignmentBytes); }

}  // namespace

Graph Mirror::for_device(const Graph& graph) {
  Graph turned = graph.empty_like();
  for (Value value = 0; value < graph.size(); ++value) {
    Op op = graph[value].op;
    if (auto* input = std::get_if<Input>(&op); input != nullptr && turned_type(*input)) {
      input->layout.strides = dense_strides(input->layout.shape, {0, 2, 3, 1});
    }
    turned.add(std::move(op), graph[value].operands);
  }
  for (const Output& output : graph.outputs()) turned.add_output(output.value, output.strides, output.phase);
  return turned;
}

void Mirror::watch(std::span<const std::span<const std::byte>> weights) {
  std::map<const std::byte*, Weight> watched;
  for (const std::span<const std::byte> memory : weights) {
    Weight& weight = watched[memory.data()];
    if (memory.size() > weight.memory.size()) weight.memory = memory;
  }
  for (const auto& [start, weight] : weights_) {
    const auto kept = watched.find(start);
    if (kept == watched.end() || kept->second.memory.size() != weight.memory.size()) drop_block(weight.block);
  }
  for (const auto& [start, weight] : weights_) {
    if (weight.block) watched[start] = weight;
  }
  brought_.clear();
  weights_ = std::move(watched);
  has_all_copies_ = false;
}

void Mirror::mark_changed(const void* weight) {
  const auto found = weights_.find(static_cast<const std::byte*>(weight));
  if (found != weights_.end()) found->second.has_changed = true;
}

void Mirror::forget(const void* weight) {
  const auto found = weights_.find(static_cast<const std::byte*>(weight));
  if (found == weights_.end()) return;
  drop_block(found->second.block);
  brought_.clear();
  weights_.erase(found);
}

// Its other weights are copied again, so that no block is held for a few of them.
void Mirror::drop_block(const std::shared_ptr<Block>& block) {
  const Block* const dropped = block.get();
  if (dropped == nullptr) return;
  has_all_copies_ = false;
  for (auto& [start, weight] : weights_) {
    if (weight.block.get() == dropped) weight.block.reset();
  }
}

void Mirror::drop_copies() {
  for (auto& [start, weight] : weights_) weight.block.reset();
  has_all_copies_ = false;
  brought_.clear();
  arguments_.reset();
}

Mirror::Weight* Mirror::weight_for(const Input& input, const void* address) {
  const auto* start = static_cast<const std::byte*>(address);
  const auto after = weights_.upper_bound(start);
  if (!input.stable || after == weights_.begin()) return nullptr;
  Weight& weight = std::prev(after)->second;
  const int64_t offset_bytes = start - weight.memory.data();
  const int64_t bytes = input.layout.span_bytes();
  const std::optional<TensorType> turned = turned_type(input);
  if (offset_bytes + bytes > std::ssize(weight.memory) || offset_bytes % input.layout.alignment_bytes != 0 ||
      (turned && bytes != std::ssize(weight.memory))) {
    return nullptr;
  }
  // The first input to read it decides the copy's form.
  if (!std::exchange(weight.has_form, true)) weight.turned = turned;
  return weight.turned == turned ? &weight : nullptr;
}

int64_t Mirror::missing_bytes(const Graph& graph, Addresses inputs) {
  has_all_copies_ =
      has_all_copies_ || std::ranges::all_of(weights_, [](const auto& entry) { return entry.second.block != nullptr; });
  if (has_all_copies_) return 0;
  std::set<const Weight*> missing;
  int64_t bytes = 0;
  for_each_input(graph, [&](const Input& input) {
    const Weight* weight = weight_for(input, inputs[input.index]);
    if (weight != nullptr && !weight->block && missing.insert(weight).second)
      bytes += padded(std::ssize(weight->memory));
  });
  return bytes;
}

std::vector<std::pair<int64_t, int64_t>> Mirror::loose_inputs(const Graph& graph, Addresses inputs) {
  std::vector<std::pair<int64_t, int64_t>> loose;
  for_each_input(graph, [&](const Input& input) {
    if (weight_for(input, inputs[input.index]) == nullptr) loose.emplace_back(input.index, input.layout.span_bytes());
  });
  return loose;
}

void Mirror::upload(std::span<const std::byte> memory, const std::optional<TensorType>& turned, std::byte* to) {
  if (!turned) return device_.backend().upload({}, memory, to);
  const auto rearranged = std::make_unique_for_overwrite<std::byte[]>(memory.size());
  (size_bytes(turned->dtype) == 2 ? turn<2> : turn<4>)(memory, turned->shape[1], rearranged.get());
  device_.backend().upload({}, {rearranged.get(), memory.size()}, to);
}

void Mirror::upload(Weight& weight) {
  weight.has_changed = true;  // In case the upload fails.
  weight.digest = sampled_digest(weight.memory);
  upload(weight.memory, weight.turned, weight.copy);
  weight.has_changed = false;
}

void Mirror::copy_missing() {
  if (has_all_copies_) return;
  std::vector<Weight*> missing;
  std::vector<int64_t> sizes;
  std::set<const Weight*> seen;
  for (Weight* weight : brought_) {
    if (weight->block || !seen.insert(weight).second) continue;
    missing.push_back(weight);
    sizes.push_back(std::ssize(weight->memory));
  }
  if (missing.empty()) return;
  Budget& budget = *tenant_->budget;
  std::vector<BlockLayout> layouts = budget.lay_out(sizes);
  if (layouts.empty()) {
    BlockLayout& all = layouts.emplace_back();
    for (size_t i = 0; i < sizes.size(); ++i) {
      all.weights.push_back(i);
      all.offsets_bytes.push_back(std::exchange(all.bytes, all.bytes + padded(sizes[i])));
    }
    all.bytes = round_up(all.bytes, device_.pager()->page_bytes());
  }
  for (const BlockLayout& layout : layouts) {
    const std::shared_ptr<Block> block = budget.allocate(*tenant_, layout.bytes);
    for (size_t i = 0; i < layout.weights.size(); ++i) {
      Weight& weight = *missing[layout.weights[i]];
      weight.block = block;
      weight.copy = block->pages->address() + layout.offsets_bytes[i];
      upload(weight);
    }
  }
}

std::byte* Mirror::argument_memory(int64_t bytes) {
  if (!arguments_ || bytes > argument_bytes_) {
    arguments_.reset();
    argument_bytes_ = round_up(bytes, device_.pager()->page_bytes());
    device_.give_back_device_memory(argument_bytes_);
    arguments_ = device_.pager()->allocate(argument_bytes_, Place::kDevice);
  }
  return arguments_->address();
}

Mirror::Arguments Mirror::bring(const Graph& graph, Addresses inputs) {
  const auto lock = device_.lock();
  std::vector<Weight*> weights(inputs.size());
  std::vector<const Input*> loose;
  for_each_input(graph, [&](const Input& input) {
    weights[input.index] = weight_for(input, inputs[input.index]);
    if (weights[input.index] == nullptr) loose.push_back(&input);
  });
  brought_ = weights;
  std::erase(brought_, nullptr);
  copy_missing();

  int64_t bytes = 0;
  for (const Input* input : loose) bytes += padded(input->layout.span_bytes());
  for (const Output& output : graph.outputs()) bytes += padded(graph.type(output.value).bytes());
  std::byte* next = argument_memory(bytes);
  const auto take = [&](int64_t size) { return std::exchange(next, next + padded(size)); };

  Arguments arguments{std::vector<const void*>(inputs.size())};
  for (size_t index = 0; index < weights.size(); ++index) {
    Weight* const weight = weights[index];
    if (weight == nullptr) continue;
    if (weight->has_changed) upload(*weight);
    arguments.inputs[index] = weight->copy + (static_cast<const std::byte*>(inputs[index]) - weight->memory.data());
  }
  for (const Input* input : loose) {
    const int64_t size = input->layout.span_bytes();
    std::byte* const place = take(size);
    upload({static_cast<const std::byte*>(inputs[input->index]), static_cast<size_t>(size)}, turned_type(*input),
           place);
    arguments.inputs[input->index] = place;
  }
  results_.clear();
  for (const Output& output : graph.outputs()) {
    const int64_t size = graph.type(output.value).bytes();
    arguments.outputs.push_back(results_.emplace_back(take(size), size).data());
  }
  return arguments;
}

bool Mirror::renew_changed() {
  bool has_renewed = false;
  for (Weight* weight : brought_) {
    if (!weight->has_changed && weight->digest == sampled_digest(weight->memory)) continue;
    const auto lock = device_.lock();
    upload(*weight);
    has_renewed = true;
  }
  return has_renewed;
}

void Mirror::fetch(std::span<void* const> outputs) {
  const auto lock = device_.lock();
  for (size_t i = 0; i < results_.size(); ++i) {
    device_.backend().download({}, results_[i].data(), {static_cast<std::byte*>(outputs[i]), results_[i].size()});
  }
  if (argument_bytes_ > kLargestKeptArgumentBytes) arguments_.reset();
}

}  // namespace headrace
