#include "backends/vulkan/driver/spirv.h"

#include <fmt/core.h>

#include <set>

#include "backends/vulkan/driver/adapter.h"
#include "core/error.h"

namespace headrace::vulkan {
namespace {

struct EmbeddedShader {
  std::string_view name;
  std::span<const uint32_t> words;
};

#include "embedded_shaders.inc"

// From the SPIR-V specification.
constexpr size_t kHeaderWords = 5;
constexpr uint32_t kOpEntryPoint = 15, kOpExecutionMode = 16, kOpCapability = 17, kOpTypeFloat = 22;
struct FloatControl {
  uint32_t capability, mode;
};
constexpr FloatControl kKeepSubnormals{4464, 4459}, kKeepNan{4466, 4461}, kRoundToEven{4467, 4462};

std::span<const uint32_t> find(std::string_view name) {
  for (const EmbeddedShader& shader : kShaders) {
    if (shader.name == name) return shader.words;
  }
  return {};
}

}  // namespace

bool has_shader(std::string_view name) { return !find(name).empty(); }

std::vector<uint32_t> shader_code(std::string_view name, const Adapter& adapter) {
  const std::span<const uint32_t> words = find(name);
  if (words.empty()) throw InternalError(fmt::format("There is no shader \"{}\".", name));
  size_t after_entry = 0;
  uint32_t entry = 0;
  std::set<uint32_t> widths;
  for (size_t at = kHeaderWords; at < words.size(); at += words[at] >> 16) {
    const uint32_t opcode = words[at] & 0xffff;
    if (opcode == kOpTypeFloat) widths.insert(words[at + 2]);
    if (opcode != kOpEntryPoint) continue;
    entry = words[at + 2];
    after_entry = at + (words[at] >> 16);
  }
  std::vector<uint32_t> capabilities, modes;
  const auto ask = [&](const FloatWidths& wanted, FloatControl control) {
    for (uint32_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i] || !widths.contains(16U << i)) continue;
      capabilities.insert(capabilities.end(), {2 << 16 | kOpCapability, control.capability});
      modes.insert(modes.end(), {4 << 16 | kOpExecutionMode, entry, control.mode, 16U << i});
    }
  };
  ask(adapter.keeps_nan, kKeepNan);
  ask(adapter.rounds_to_even, kRoundToEven);
  ask(adapter.keeps_subnormals, kKeepSubnormals);
  std::vector<uint32_t> code(words.begin(), words.end());
  code.insert(code.begin() + static_cast<ptrdiff_t>(after_entry), modes.begin(), modes.end());
  code.insert(code.begin() + kHeaderWords, capabilities.begin(), capabilities.end());
  return code;
}

}  // namespace headrace::vulkan
