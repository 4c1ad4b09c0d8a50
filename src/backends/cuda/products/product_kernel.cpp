#include "backends/cuda/products/product_kernel.h"

#include <fmt/format.h>

#include <utility>

#include "backends/cuda/products/matrices.h"
#include "backends/cuda/products/pack.h"
#include "backends/cuda/products/patches.h"

namespace headrace::cuda {
namespace {

// Whether each column's taps and channels follow one another, in aligned vectors.
bool is_packed(const Layout& weight) {
  const Shape& shape = weight.shape;
  return weight.has_vector_rows() && (shape[2] == 1 || weight.strides[2] == shape[3]) &&
         (shape[1] == 1 || weight.strides[1] == shape[2] * shape[3]);
}

std::string unit_name(const Product& product, const Schedule& schedule) {
  if (!schedule.is_sm90()) return product.is_exact() ? "fma" : "mma";
  return schedule.sm90_name();
}

auto sm90_launcher(const Product& product, const Schedule& schedule) {
  if (schedule.is_late) return &launch_multiply_late_sm90;
  if (product.has_scale && !schedule.has_partials) return &launch_multiply_scaled_sm90;
  return &launch_multiply_sm90;
}

}  // namespace

ProductKernel::ProductKernel(ProductSpec spec, const DeviceInfo& device)
    : spec_(std::move(spec)), product_(describe(spec_)), sm_count_(device.sm_count) {
  product_.channels = packed_channels(spec_.x);
  // A tile starts its sums from the residual, so nothing may come between the two; and its GELU is not quite float32.
  const bool activates = spec_.activation != Activation::kNone || spec_.gated;
  const bool on_sm90 = device.hopper && suits_sm90();
  const bool tiles_scale = on_sm90 && size_bytes(product_.dtype) == 2;
  const bool needs_partials = !product_.has_vectors || (spec_.scale ? !tiles_scale : activates && spec_.residual) ||
                              (product_.is_exact() && spec_.activation == Activation::kGelu);
  schedule_ = choose_schedule(product_, on_sm90, needs_partials, sm_count_);
  if (const std::optional<double> ns = patches_ns(product_, sm_count_); ns && !schedule_.is_sm90()) {
    takes_patches_ = *ns < schedule_.estimate_ns;
    if (takes_patches_) schedule_ = {.estimate_ns = *ns};
  }
  apply_schedule(schedule_, product_);
  takes_matrices_ = !schedule_.is_sm90() && suits_matrices(product_);
  if (schedule_.has_partials) reserve(use_partials(product_));

  if (!spec_.x.has_vector_rows()) {
    TensorType type = spec_.x.type();
    type.shape[3] = product_.channels;
    product_.x_strides = pixel_strides(Layout::row_major(type));
    packed_x_ = reserve(type.bytes());
  }
  for (size_t part = 0; part < spec_.parts.size(); ++part) place_weight(part);
  const auto mark = [](bool holds, std::string_view text) { return holds ? text : ""; };
  name_ = fmt::format("{}{}{}{}_{}{}{}{}", spec_.op_name, mark(spec_.upsample, "_folded"),
                      mark(product_.has_scale, "_scaled"), mark(product_.turned_weights, "_turned"),
                      unit_name(product_, schedule_), mark(takes_patches_, "_patches"),
                      mark(takes_matrices_, "_matrices"), mark(schedule_.splits > 1, "_split"));
}

bool ProductKernel::packs_weight(size_t part) const {
  const Layout& weight = spec_.parts[part].weight.layout;
  if (product_.turned_weights) return false;
  if (spec_.batched) return !weight.has_vector_rows() || !weight.is_row_major();
  return spec_.upsample || !is_packed(weight);
}

bool ProductKernel::suits_sm90() const {
  for (size_t part = 0; part < spec_.parts.size() && !product_.turned_weights; ++part) {
    // A packed weight has room for a whole last band, but its gates must still start on one.
    const bool has_bands = product_.result_columns(product_.parts[part]) % kBandColumns == 0;
    if (!has_bands && (spec_.gated || !packs_weight(part))) return false;
  }
  return fits_sm90(product_);
}

void ProductKernel::place_weight(size_t part) {
  const int phases = spec_.upsample ? product_.part_count : 1;
  int64_t stride = phases * product_.depth();
  if (packs_weight(part)) {
    const int64_t columns = round_up(product_.slices * product_.parts[part].columns, kBandColumns);
    packed_weights_.at(part) = reserve(columns * stride * size_bytes(product_.dtype));
  } else if (product_.turned_weights) {
    stride = spec_.parts[part].weight.layout.strides[3];
  } else if (!spec_.batched) {
    stride = spec_.parts[part].weight.layout.strides[0];
  }
  for (Part& phase : std::span(&product_.parts[part], phases)) phase.weight_stride = stride;
}

int64_t ProductKernel::reserve(int64_t bytes) {
  return std::exchange(scratch_bytes_, scratch_bytes_ + round_up(bytes, kBufferAlignmentBytes));
}

double ProductKernel::estimate_ns() const {
  return schedule_.estimate_ns + (packed_weights_[0] ? pack_ns(spec_.parts[0].weight.layout.type().bytes()) : 0);
}

void ProductKernel::launch(const Launch& launch) const {
  cudaStream_t stream = stream_of(launch.queue);
  auto* scratch = static_cast<std::byte*>(launch.scratch);
  Product product = bind(product_, spec_, launch);
  if (packed_x_) {
    launch_pack(spec_.x, product.x, scratch + *packed_x_, stream);
    product.x = scratch + *packed_x_;
  }
  for (size_t part = 0; part < spec_.parts.size(); ++part) {
    const std::optional<int64_t>& offset = packed_weights_.at(part);
    if (!offset) continue;
    std::byte* packed = scratch + *offset;
    (spec_.upsample ? launch_fold : launch_pack)(spec_.parts[part].weight.layout, product.parts[part].weight, packed,
                                                 stream);
    for (Part& phase : std::span(&product.parts[part], spec_.upsample ? product.part_count : 1)) {
      phase.weight = packed;
      packed += product.depth() * size_bytes(product.dtype);
    }
  }
  if (schedule_.is_sm90()) {
    sm90_launcher(product, schedule_)(product, schedule_.shape, schedule_.paired, sm_count_, stream);
  } else if (takes_patches_) {
    launch_multiply_patches(product, stream);
  } else if (takes_matrices_) {
    launch_multiply_matrices(product, sm_count_, stream);
  } else {
    launch_multiply_sm80(product, stream);
  }
  if (schedule_.has_partials) launch_finish(product, stream);
}

}  // namespace headrace::cuda
