// Runs any ProductSpec with one group: packs the operands that need it, multiplies, and finishes if it must.
#pragma once

#include <string>

#include "backends/cuda/products/product_spec.h"
#include "backends/cuda/products/schedule.h"

namespace headrace::cuda {

// Its name tells the schedule: "linear_mma_split", "conv2d_folded_wgmma_128x160_turns_paired".
class ProductKernel final : public Kernel {
 public:
  ProductKernel(ProductSpec spec, const DeviceInfo& device);

  std::string_view name() const override { return name_; }
  int64_t scratch_bytes() const override { return scratch_bytes_; }
  void launch(const Launch& launch) const override;
  double estimate_ns() const;

 private:
  bool packs_weight(size_t part) const;
  bool suits_sm90() const;
  void place_weight(size_t part);
  // Returns the offset in scratch.
  int64_t reserve(int64_t bytes);

  ProductSpec spec_;
  Product product_;
  Schedule schedule_;
  bool takes_patches_ = false, takes_matrices_ = false;  // In place of launch_multiply_sm80.
  int sm_count_;
  std::string name_;
  int64_t scratch_bytes_ = 0;
  // Offsets in scratch, of the operands that are packed.
  std::optional<int64_t> packed_x_;
  std::array<std::optional<int64_t>, kMaxParts> packed_weights_;
};

}  // namespace headrace::cuda
