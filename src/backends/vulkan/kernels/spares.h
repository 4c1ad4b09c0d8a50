// Keeps the compiler out of a new size: the variants of a shader that other sizes would choose are built with the
// first.
#pragma once

#include "backends/vulkan/traits.h"
#include "backends/vulkan/variant.h"

namespace headrace::vulkan {

std::vector<Variant> spares_of(const Variant& variant, const Traits& traits);

}  // namespace headrace::vulkan
