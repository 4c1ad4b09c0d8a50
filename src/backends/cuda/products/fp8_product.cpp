#include "backends/cuda/products/fp8_product.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/cuda/fp8/round_rows.h"
#include "backends/cuda/products/matrices.h"
#include "backends/cuda/products/schedule.h"

namespace headrace::cuda {
namespace {

// Scratch holds the units, and then the rounded rows of x and of each weight.
class Fp8ProductKernel final : public Kernel {
 public:
  Fp8ProductKernel(ProductSpec spec, const DeviceInfo& device)
      : spec_(std::move(spec)), product_(describe(spec_)), sm_count_(device.sm_count) {
    product_.is_fp8 = true;
    schedule_ = choose_schedule(product_, device.hopper, /*needs_partials=*/false, sm_count_);
    apply_schedule(schedule_, product_);
    rounded_rows_ = round_up(product_.rows, kThreadColumns);
    for (size_t index = 0; index < spec_.parts.size(); ++index) {
      Part& part = product_.parts[index];
      part.weight_stride = spec_.parts[index].weight.layout.strides[0];
      part.first_unit = static_cast<int>(rounded_rows_);
      rounded_rows_ += part.columns;
    }
    name_ = fmt::format("{}{}_fp8_{}", spec_.op_name, product_.has_scale ? "_scaled" : "",
                        schedule_.is_sm90() ? schedule_.sm90_name() : "mma_matrices");
  }

  std::string_view name() const override { return name_; }
  int64_t scratch_bytes() const override { return units_bytes() + rounded_rows_ * product_.channels; }

  void launch(const Launch& launch) const override {
    cudaStream_t stream = stream_of(launch.queue);
    std::byte* rounded = static_cast<std::byte*>(launch.scratch) + units_bytes();
    Product product = bind(product_, spec_, launch);
    launch_round_rows(product, rounded, launch.scratch, stream);
    product.units = launch.scratch;
    product.x = rounded;
    product.x_strides = {.x = product.channels};
    for (Part& part : std::span(product.parts, product.part_count)) {
      part.weight = rounded + part.first_unit * product.channels;
      part.weight_stride = product.channels;
    }
    if (schedule_.is_sm90()) {
      launch_multiply_fp8_sm90(product, schedule_.shape, schedule_.paired, sm_count_, stream);
    } else {
      launch_multiply_fp8_matrices(product, sm_count_, stream);
    }
  }

 private:
  int64_t units_bytes() const { return round_up(rounded_rows_ * size_bytes(DType::kBFloat16), kBufferAlignmentBytes); }

  ProductSpec spec_;
  Product product_;
  Schedule schedule_;
  int sm_count_;
  int64_t rounded_rows_ = 0;
  std::string name_;
};

}  // namespace

std::unique_ptr<Kernel> try_fp8_product(const ProductSpec& spec, const DeviceInfo& device) {
  if (!spec.allow_fp8 || !device.has_fp8() || size_bytes(spec.x.dtype) != 2 || !spec.x.has_vector_rows())
    return nullptr;
  const Product product = describe(spec);
  if (!product.has_vectors || !suits_matrices(product)) return nullptr;
  if (product.channels % kVectorBytes != 0 || product.channels > kLongestRoundedRow) return nullptr;
  for (size_t index = 0; index < spec.parts.size(); ++index) {
    const bool has_bands = product.result_columns(product.parts[index]) % kBandColumns == 0;
    if (!has_bands || !spec.parts[index].weight.layout.has_vector_rows()) return nullptr;
  }
  return std::make_unique<Fp8ProductKernel>(spec, device);
}

}  // namespace headrace::cuda
