// Compute pipelines: one for each shader and set of specialisation constants, none of which is a tensor's size.
#pragma once

#include <map>
#include <memory>

#include "backends/vulkan/driver/gpu.h"

namespace headrace::vulkan {

// Every device has this many bytes of push constants. A shader that needs more also reads a table: a uniform buffer.
constexpr size_t kPushBytes = 128;
constexpr size_t kLargestTableBytes = 1024;

struct Pipeline {
  std::string_view shader;
  std::vector<uint32_t> constants;  // By constant_id: the threads in a workgroup, the lanes, then the shader's own.
  Owned<VkPipeline> handle;
};

class Pipelines {
 public:
  explicit Pipelines(const Gpu& gpu);

  // Only notes that it is wanted. `shader` must outlive this.
  std::shared_ptr<const Pipeline> find(std::string_view shader, uint32_t threads, const std::vector<uint32_t>& constants);
  // The first use of one builds all that are wanted, on all cores, since a driver may take 0.1 s for each.
  VkPipeline built(const Pipeline& pipeline);

  VkPipelineLayout layout() const { return layout_; }
  VkDescriptorSetLayout table_layout() const { return table_layout_; }

 private:
  void build(Pipeline& pipeline) const;

  const Gpu& gpu_;
  Owned<VkDescriptorSetLayout> table_layout_;
  Owned<VkPipelineLayout> layout_;
  std::map<std::pair<std::string_view, std::vector<uint32_t>>, std::shared_ptr<Pipeline>> pipelines_;
};

}  // namespace headrace::vulkan
