// The shaders, compiled at build time.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace headrace::vulkan {

struct Adapter;

// False if the build's shader compiler was too old for it.
bool has_shader(std::string_view name);

// The code of shaders/NAME.comp, with the float controls that the device offers switched on.
std::vector<uint32_t> shader_code(std::string_view name, const Adapter& adapter);

}  // namespace headrace::vulkan
