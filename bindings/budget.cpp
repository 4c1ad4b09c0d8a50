// Lets Python share a budget among models, and put their weights in its blocks.
#include "runtime/budget.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "call.h"

namespace headrace {
namespace {

using Bytes = nb::ndarray<nb::pytorch, uint8_t, nb::ndim<1>>;

// The tensor keeps the block alive.
Bytes view_of(const std::shared_ptr<Block>& block, int64_t offset_bytes, size_t bytes, int cuda_index) {
  const nb::capsule owner(new std::shared_ptr<Block>(block),
                          [](void* held) noexcept { delete static_cast<std::shared_ptr<Block>*>(held); });
  return {block->pages->address() + offset_bytes,
          {bytes},
          owner,
          {},
          nb::dtype<uint8_t>(),
          nb::device::cuda::value,
          cuda_index};
}

std::vector<bool> holds(const Tenant& tenant, const std::vector<uintptr_t>& addresses, bool only_own) {
  std::vector<bool> held;
  held.reserve(addresses.size());
  for (const uintptr_t address : addresses) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch hands addresses over as integers.
    const std::shared_ptr<Block> block = tenant.budget->find(reinterpret_cast<void*>(address));
    held.push_back(block && (!only_own || block->tenant == &tenant));
  }
  return held;
}

Blocks blocks_at(const Tenant& tenant, const Addresses& addresses) {
  std::set<std::shared_ptr<Block>> blocks;
  for (const void* address : to_pointers(addresses)) blocks.insert(tenant.budget->find(address));
  blocks.erase(nullptr);
  return {blocks.begin(), blocks.end()};
}

int64_t room_beside(const Tenant& tenant, const Addresses& addresses) {
  int64_t bytes = tenant.budget->room_bytes(0);
  for (const auto& block : blocks_at(tenant, addresses)) bytes -= block->bytes;
  return bytes;
}

void make_room_for(const Tenant& tenant, const Addresses& addresses) {
  const Needs needs{.resident = blocks_at(tenant, addresses)};
  tenant.budget->make_room(tenant, needs, tenant.budget->room_bytes(0));
  tenant.budget->note_use(needs.resident);
}

}  // namespace

void bind_budget(nb::module_& module) {
  nb::class_<BlockLayout>(module, "BlockLayout")
      .def_ro("weights", &BlockLayout::weights)
      .def_ro("offsets_bytes", &BlockLayout::offsets_bytes)
      .def_ro("bytes", &BlockLayout::bytes);
  nb::class_<WeightUsage>(module, "WeightUsage")
      .def_ro("device_bytes", &WeightUsage::device_bytes)
      .def_ro("host_bytes", &WeightUsage::host_bytes)
      .def_ro("pinned_bytes", &WeightUsage::pinned_bytes);
  nb::class_<Block>(module, "Block").def("view", view_of).def("is_on_host", [](const Block& self) {
    return self.place == Place::kHost;
  });

  nb::class_<Tenant>(module, "Tenant")
      .def("holds", holds, nb::arg(), nb::arg("only_own") = false, WithoutGil())
      .def("set_fixed_bytes", [](Tenant& self, int64_t bytes) { self.fixed_bytes = bytes; })
      .def("add_waiting_bytes", [](Tenant& self, int64_t bytes) { self.waiting_bytes += bytes; })
      .def("room_beside", room_beside, WithoutGil())
      .def("make_room_for", make_room_for, WithoutGil())
      .def("set_allocates_on_host", [](Tenant& self, bool value) { self.allocates_on_host = value; })
      .def("set_runs_between_others", [](Tenant& self, bool value) { self.runs_between_others = value; })
      .def(
          "allocate", [](const Tenant& self, int64_t bytes) { return self.budget->allocate(self, bytes); },
          WithoutGil())
      .def(
          "usage", [](const Tenant& self) { return self.budget->usage(&self); }, WithoutGil());

  nb::class_<Budget>(module, "Budget")
      .def("add_tenant", &Budget::add_tenant, WithoutGil())
      .def("lay_out", [](const Budget& self, const std::vector<int64_t>& sizes) { return self.lay_out(sizes); })
      .def("require_space", &Budget::require_space, WithoutGil())
      .def(
          "room_bytes", [](const Budget& self) { return self.room_bytes(0); }, WithoutGil())
      .def("is_short_of_memory", &Budget::is_short_of_memory, WithoutGil());
  module.def(
      "make_budget",
      [](const std::shared_ptr<Device>& device, std::optional<int64_t> limit_bytes) {
        return std::make_shared<Budget>(device, std::min(limit_bytes.value_or(Budget::kNoLimit), Budget::kNoLimit));
      },
      nb::arg(), nb::arg().none());
}

}  // namespace headrace
