#include "backends/cuda/products/product_spec.h"

#include <algorithm>

namespace headrace::cuda {
namespace {

constexpr int kPhases = 4;

WindowAxis window_axis(const ProductSpec& spec, size_t axis) {
  const int64_t input = spec.x.shape[1 + axis];
  if (spec.upsample) return {.input = input, .output = input, .taps = 2, .pad_before = 1};
  const int64_t frames = axis == 0 ? spec.frame_taps : 1;
  const int64_t taps = spec.batched ? 1 : spec.parts[0].weight.layout.shape[1 + axis] / frames;
  return {input, spec.result.shape[1 + axis], taps, spec.stride[axis], spec.dilation[axis], spec.pad_before[axis]};
}

// Phase (y, x) writes every second pixel, starting there, and its window lies that much further on.
void split_into_phases(Product& product) {
  const Part whole = product.parts[0];
  product.part_count = kPhases;
  for (int phase = 0; phase < kPhases; ++phase) {
    const Pixel first{0, phase / 2, phase % 2};
    Part& part = product.parts[phase] = whole;
    part.first_tap_y = first.y;
    part.first_tap_x = first.x;
    part.result_offset = product.result_strides.offset(first);
    part.residual_offset = product.residual_strides.offset(first);
  }
  for (PixelStrides* strides : {&product.result_strides, &product.residual_strides}) {
    strides->y *= 2;
    strides->x *= 2;
  }
}

bool is_absent_or_vectors(const std::optional<Source>& source) { return !source || source->layout.has_vector_rows(); }

// Whether MatMul's b is one row-major matrix that the kernels can read as it lies.
bool has_turned_weight(const ProductSpec& spec) {
  if (!spec.batched || size_bytes(spec.x.dtype) != 2 || spec.x.shape[0] * spec.x.shape[1] != 1) return false;
  Layout b = spec.parts[0].weight.layout;
  std::swap(b.shape[2], b.shape[3]);
  std::swap(b.strides[2], b.strides[3]);
  return b.has_vector_rows() && b.shape[2] % kThreadColumns == 0;
}

const void* address(const std::optional<Source>& source, const Launch& launch) {
  return source ? launch.operands[source->position] : nullptr;
}

}  // namespace

std::optional<Source> source_at(const KernelSpec& spec, size_t position) {
  if (position >= spec.operands.size()) return std::nullopt;
  const std::optional<Layout>& layout = spec.operands[position];
  if (!layout) return std::nullopt;
  return Source{position, *layout};
}

PixelStrides pixel_strides(const Layout& images) { return {images.strides[0], images.strides[1], images.strides[2]}; }

Product describe(const ProductSpec& spec) {
  Product product{
      .dtype = spec.x.dtype, .activation = spec.activation, .gated = spec.gated, .allow_tf32 = spec.allow_tf32};
  product.has_scale = spec.scale.has_value();
  product.has_addend = spec.shift || spec.residual;
  product.height = window_axis(spec, 0);
  product.width = window_axis(spec, 1);
  product.images = spec.result.shape[0];
  product.frame_taps = spec.frame_taps;
  product.channels = spec.x.shape[3];
  product.rows = product.images * product.height.output * product.width.output;
  product.slices = spec.batched ? product.images * product.height.output : 1;
  product.turned_weights = has_turned_weight(spec);
  product.x_strides = pixel_strides(spec.x);
  product.result_strides = pixel_strides(spec.result);
  if (spec.residual) product.residual_strides = pixel_strides(spec.residual->layout);
  if (spec.shift) product.shift_stride = spec.shift->layout.strides[0];

  product.has_vectors = spec.result.has_vector_rows() && spec.first_column % kThreadColumns == 0 &&
                        is_absent_or_vectors(spec.shift) && is_absent_or_vectors(spec.scale) &&
                        is_absent_or_vectors(spec.residual);
  int64_t column = spec.first_column;
  for (const PartSpec& given : spec.parts) {
    Part& part = product.parts[product.part_count++];
    part.columns = given.weight.layout.shape[spec.batched ? 2 : 0];
    part.result_offset = column;
    column += part.columns;
    product.has_vectors &= product.result_columns(part) % kThreadColumns == 0 && is_absent_or_vectors(given.bias);
  }
  if (spec.upsample) split_into_phases(product);
  return product;
}

Product bind(Product product, const ProductSpec& spec, const Launch& launch) {
  product.x = launch.operands[0];
  product.shift = address(spec.shift, launch);
  product.scale = address(spec.scale, launch);
  product.residual = address(spec.residual, launch);
  product.result = launch.result;
  if (product.partial_columns > 0) product.partials = static_cast<float*>(launch.scratch);
  for (int index = 0; index < product.part_count; ++index) {
    const PartSpec& given = spec.parts[spec.upsample ? 0 : index];
    product.parts[index].weight = launch.operands[given.weight.position];
    product.parts[index].bias = address(given.bias, launch);
  }
  return product;
}

int64_t use_partials(Product& product) {
  for (Part& part : std::span(product.parts, product.part_count)) {
    part.first_partial_column = product.partial_columns;
    product.partial_columns += round_up(part.columns, kThreadColumns);
  }
  return product.tiling.splits * product.rows * product.partial_columns * size_bytes(DType::kFloat32);
}

}  // namespace headrace::cuda
