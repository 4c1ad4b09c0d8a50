// Linear, GroupedLinear and MatMul as Products.
#include <algorithm>

#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/products/fp8_product.h"
#include "backends/cuda/products/narrow.h"
#include "backends/cuda/products/product_kernel.h"
#include "backends/cuda/products/product_sum.h"
#include "ops/product_sum.h"

namespace headrace::cuda {
namespace {

// [rows, columns] -> [1, 1, rows, columns]
Layout as_line_of_pixels(Layout matrix) {
  matrix.shape.insert(matrix.shape.begin(), 2, 1);
  matrix.strides.insert(matrix.strides.begin(), 2, 0);
  return matrix;
}

PartSpec linear_part(const KernelSpec& spec, size_t weight_position, size_t bias_position) {
  // [columns, channels] -> [columns, 1, 1, channels]
  Layout weight = spec.operands[weight_position].value();
  weight.shape.insert(weight.shape.begin() + 1, 2, 1);
  weight.strides.insert(weight.strides.begin() + 1, 2, 0);
  return {{weight_position, std::move(weight)}, source_at(spec, bias_position)};
}

template <class LinearOp>
ProductSpec matrix_product(const LinearOp& op, const KernelSpec& spec) {
  return {.op_name = LinearOp::kName,
          .x = as_line_of_pixels(spec.operands[0].value()),
          .result = as_line_of_pixels(spec.result),
          .allow_tf32 = op.allow_tf32,
          .allow_fp8 = op.allow_fp8};
}

std::unique_ptr<Kernel> prepare_product(ProductSpec spec, const DeviceInfo& device) {
  if (auto fp8 = try_fp8_product(spec, device)) return fp8;
  if (auto narrow = try_narrow_product(spec)) return narrow;
  return std::make_unique<ProductKernel>(std::move(spec), device);
}

// Any number of parts, kMaxParts to a launch.
class GroupedLinearKernel final : public Kernel {
 public:
  GroupedLinearKernel(const GroupedLinear& op, const KernelSpec& spec, const DeviceInfo& device) {
    const size_t parts = GroupedLinear::parts(spec.operands.size());
    int64_t column = 0;
    for (size_t first = 0; first < parts; first += kMaxParts) {
      ProductSpec batch = matrix_product(op, spec);
      batch.first_column = column;
      for (size_t part = first; part < std::min(parts, first + kMaxParts); ++part) {
        batch.parts.push_back(linear_part(spec, GroupedLinear::weight(part), GroupedLinear::bias(part)));
        column += batch.parts.back().weight.layout.shape[0];
      }
      batches_.push_back(prepare_product(std::move(batch), device));
      scratch_bytes_ = std::max(scratch_bytes_, batches_.back()->scratch_bytes());
    }
  }

  std::string_view name() const override { return batches_.front()->name(); }
  int64_t scratch_bytes() const override { return scratch_bytes_; }
  void launch(const Launch& launch) const override {
    for (const auto& batch : batches_) batch->launch(launch);
  }

 private:
  std::vector<std::unique_ptr<Kernel>> batches_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Linear& op, const KernelSpec& spec, const DeviceInfo& device) {
  ProductSpec product = matrix_product(op, spec);
  product.parts = {linear_part(spec, Linear::kWeight, Linear::kBias)};
  product.scale = source_at(spec, Linear::kScale);
  product.residual = source_at(spec, Linear::kResidual);
  if (product.residual) product.residual->layout = as_line_of_pixels(product.residual->layout);
  product.activation = op.activation;
  product.gated = op.gated;
  return prepare_product(std::move(product), device);
}

std::unique_ptr<Kernel> prepare(const GroupedLinear& op, const KernelSpec& spec, const DeviceInfo& device) {
  return std::make_unique<GroupedLinearKernel>(op, spec, device);
}

std::unique_ptr<Kernel> prepare(const MatMul& op, const KernelSpec& spec, const DeviceInfo& device) {
  const std::optional<Source> addend = source_at(spec, ProductSum::kAddend);
  if (addend && (spec.operands[ProductSum::kScale] || !addend->layout.has_rows())) return prepare_product_sum(spec);
  Layout weight = spec.operands[MatMul::kB].value();
  std::swap(weight.shape[2], weight.shape[3]);
  std::swap(weight.strides[2], weight.strides[3]);
  return prepare_product({.op_name = MatMul::kName,
                          .x = spec.operands[MatMul::kA].value(),
                          .result = spec.result,
                          .parts = {{{MatMul::kB, std::move(weight)}}},
                          .residual = addend,
                          .allow_tf32 = op.allow_tf32,
                          .batched = true},
                         device);
}

}  // namespace headrace::cuda
