// A kernel as data: the dispatches that it makes. The back end finds the barriers between them from their addresses.
#pragma once

#include <array>
#include <cstring>

#include "backends/vulkan/traits.h"
#include "runtime/backend.h"

namespace headrace::vulkan {

struct Address {
  enum class Space : uint8_t { kNull, kOperand, kResult, kScratch, kFault };
  Space space = Space::kNull;
  int64_t start = 0;         // The operand's position, or the first byte in scratch.
  int64_t bytes = 0;         // Of scratch.
  int64_t offset_bytes = 0;  // Added for the shader. Barriers go by the whole tensor.
  bool writes = false;

  // Null if the operand is left out.
  static Address operand(size_t position) { return {Space::kOperand, static_cast<int64_t>(position)}; }
  static Address result() { return {.space = Space::kResult, .writes = true}; }
  Address written() const { return {space, start, bytes, offset_bytes, true}; }
  Address plus(int64_t more_bytes) const { return {space, start, bytes, offset_bytes + more_bytes, writes}; }
};

// Numbers as a shader's scalar layout has them, 32 bits each. Integers wrap, as the shaders' arithmetic does.
class Words {
 public:
  template <class... Values>
  Words(const Values&... values) {
    (add(values), ...);
  }
  template <class Value>
  void add(const Value& value) {
    if constexpr (std::is_floating_point_v<Value>) {
      append(static_cast<float>(value));
    } else if constexpr (std::is_scalar_v<Value>) {
      append(static_cast<uint32_t>(value));
    } else {
      for (const auto& item : value) add(item);
    }
  }
  operator std::vector<std::byte>() const { return bytes_; }
  operator std::vector<uint32_t>() const {
    std::vector<uint32_t> words(bytes_.size() / 4);
    if (!words.empty()) std::memcpy(words.data(), bytes_.data(), bytes_.size());
    return words;
  }

 private:
  template <class Word>
  void append(Word word) {
    bytes_.resize(bytes_.size() + 4);
    std::memcpy(&bytes_[bytes_.size() - 4], &word, 4);
  }

  std::vector<std::byte> bytes_;
};

// The shaders' Divisor: the value, and the multiplier and shifts that divide by it (Granlund and Montgomery, 1994).
std::array<uint32_t, 4> divisor(int64_t value);

struct Dispatch {
  std::string_view shader;
  uint32_t threads = 256;
  std::vector<uint32_t> constants;  // From constant_id 2 on.
  int64_t groups = 1;
  std::vector<Address> addresses;  // Push constants, followed by `push`.
  std::vector<std::byte> push, table;
  double flops = 0;
  uint32_t rounds = 1;  // It runs this many times, one after another.
};

struct Recipe {
  Traits traits;
  std::string name;
  std::vector<Dispatch> dispatches;
  int64_t scratch_bytes = 0;

  void add(Dispatch dispatch) { dispatches.push_back(std::move(dispatch)); }
  Address scratch(int64_t bytes) {
    const Address address{Address::Space::kScratch, scratch_bytes, bytes};
    scratch_bytes += round_up(bytes, kBufferAlignmentBytes);
    return address;
  }
};

// Whether every run of `count` elements that starts at a multiple of `count` in a row is one aligned access.
bool has_vectors(const Layout& layout, int64_t count);
// The same for all of these that are present.
bool have_vectors(std::span<const std::optional<Layout>> layouts, int64_t count);

}  // namespace headrace::vulkan
