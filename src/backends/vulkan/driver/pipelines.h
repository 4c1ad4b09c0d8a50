// Compute pipelines: one for each shader and set of specialisation constants, none of which is a tensor's size.
#pragma once

#include <map>
#include <memory>

#include "backends/vulkan/driver/gpu.h"
#include "backends/vulkan/variant.h"

namespace headrace::vulkan {

// Every device has this many bytes of push constants. A shader that needs more also reads a table: a uniform buffer.
constexpr size_t kPushBytes = 128;
constexpr size_t kLargestTableBytes = 1024;

struct Pipeline {
  Owned<VkPipeline> handle;
  bool is_spare = false, has_spares = false;
};

class Pipelines {
 public:
  explicit Pipelines(const Gpu& gpu);

  // Only notes that it is wanted, and with it those that `find_spares` gives.
  std::shared_ptr<const Pipeline> find(const Variant& variant,
                                       const std::function<std::vector<Variant>()>& find_spares);
  // The first use of one builds all that are wanted, on all cores, since a driver may take a second for each. A
  // software driver takes far longer, and builds no spares.
  VkPipeline built(const Pipeline& pipeline);
  size_t count() const { return pipelines_.size(); }

  VkPipelineLayout layout() const { return layout_; }
  VkDescriptorSetLayout table_layout() const { return table_layout_; }

 private:
  const std::shared_ptr<Pipeline>& entry(const Variant& variant);
  void build(const Variant& variant, Pipeline& pipeline) const;

  const Gpu& gpu_;
  Owned<VkDescriptorSetLayout> table_layout_;
  Owned<VkPipelineLayout> layout_;
  std::map<Variant, std::shared_ptr<Pipeline>> pipelines_;
};

}  // namespace headrace::vulkan
