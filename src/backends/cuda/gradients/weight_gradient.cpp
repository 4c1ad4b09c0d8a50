// A WeightGradient bound to its layouts: what must be copied first, and which kernels run.
#include <fmt/core.h>

#include <limits>
#include <utility>

#include "backends/cuda/gradients/gradients.h"
#include "backends/cuda/gradients/weight_problem.h"
#include "backends/cuda/products/pack.h"

namespace headrace::cuda {
namespace {

// The copy engine's coordinates are 32-bit, with room for a last tile.
constexpr int64_t kLargestSm90Extent = std::numeric_limits<int32_t>::max() / 2;

WindowAxis window_axis(const WeightGradient& op, const Shape& x, const Shape& dy, size_t axis) {
  return {x[1 + axis], dy[1 + axis], op.taps[axis], op.stride[axis], op.dilation[axis], op.pad_before[axis]};
}

int64_t pixel_count(const Shape& images) { return images[0] * images[1] * images[2]; }

// Empty if the kernels cannot read the operand where it lies.
std::optional<PixelStrides> strides_in_place(const Layout& operand, bool as_line) {
  if (!operand.has_vector_rows()) return std::nullopt;
  if (!as_line) return PixelStrides{operand.strides[0], operand.strides[1], operand.strides[2]};
  const auto flat = reshape_strides(operand.shape, operand.strides, {pixel_count(operand.shape), operand.shape[3]});
  return flat ? std::optional(PixelStrides{.x = flat->front()}) : std::nullopt;
}

class WeightGradientKernel final : public Kernel {
 public:
  WeightGradientKernel(const WeightGradient& op, const KernelSpec& spec, const DeviceInfo& device)
      : operands_{spec.operands[WeightGradient::kX].value(), spec.operands[WeightGradient::kDy].value()},
        sm_count_(device.sm_count) {
    const Shape& x = operands_[WeightGradient::kX].shape;
    const Shape& dy = operands_[WeightGradient::kDy].shape;
    const Layout& result = spec.result;
    problem_ = {.dtype = operands_[WeightGradient::kX].dtype,
                .float32_result = result.dtype == DType::kFloat32,
                .has_quads = result.shape[1] % 4 == 0 && result.strides[0] % 4 == 0 &&
                             result.alignment_bytes >= 4 * size_bytes(result.dtype),
                .outs = dy[3],
                .ins = x[3],
                .result_stride = result.strides[0]};
    if (op.taps == Size2d{1, 1}) {
      problem_.width = {.input = pixel_count(x), .output = pixel_count(x)};
    } else {
      problem_.images = x[0];
      problem_.height = window_axis(op, x, dy, 0);
      problem_.width = window_axis(op, x, dy, 1);
    }
    on_sm90_ = device.hopper && problem_.width.stride == 1 &&
               std::max({pixel_count(x), pixel_count(dy), x[3], dy[3]}) <= kLargestSm90Extent;
    problem_.schedule = choose_weight_schedule(problem_, on_sm90_, sm_count_);
    const WeightSchedule& schedule = problem_.schedule;
    reserve(int64_t{schedule.split_jobs()} * schedule.tile.elements() * size_bytes(DType::kFloat32));
    problem_.x_strides = place(WeightGradient::kX);
    problem_.dy_strides = place(WeightGradient::kDy);
    name_ = fmt::format("weight_gradient_{}_{}x{}{}", on_sm90_ ? "wgmma" : "mma", schedule.tile.outs,
                        schedule.tile.columns(), schedule.split_tiles > 0 ? "_split" : "");
  }

  std::string_view name() const override { return name_; }
  int64_t scratch_bytes() const override { return scratch_bytes_; }

  void launch(const Launch& launch) const override {
    cudaStream_t stream = stream_of(launch.queue);
    const auto readable = [&](size_t operand) -> const void* {
      const std::optional<int64_t>& offset = packed_.at(operand);
      if (!offset) return launch.operands[operand];
      std::byte* packed = static_cast<std::byte*>(launch.scratch) + *offset;
      launch_pack(operands_.at(operand), launch.operands[operand], packed, stream);
      return packed;
    };
    WeightProblem problem = problem_;
    problem.x = readable(WeightGradient::kX);
    problem.dy = readable(WeightGradient::kDy);
    problem.result = launch.result;
    problem.partials = static_cast<float*>(launch.scratch);
    if (on_sm90_) {
      launch_weight_gradient_sm90(problem, sm_count_, stream);
    } else {
      launch_weight_gradient_sm80(problem, stream);
    }
    if (problem.schedule.split_tiles > 0) launch_weight_finish(problem, stream);
  }

 private:
  // The strides with which the kernels read an operand, or its copy in scratch.
  PixelStrides place(size_t operand) {
    const Layout& layout = operands_.at(operand);
    if (const auto strides = strides_in_place(layout, problem_.taps() == 1)) return *strides;
    TensorType type = layout.type();
    type.shape[3] = packed_channels(layout);
    packed_.at(operand) = reserve(type.bytes());
    const Strides strides = row_major_strides(type.shape);
    return {strides[0], strides[1], strides[2]};
  }

  int64_t reserve(int64_t bytes) {
    return std::exchange(scratch_bytes_, scratch_bytes_ + round_up(bytes, kBufferAlignmentBytes));
  }

  std::array<Layout, 2> operands_;
  std::array<std::optional<int64_t>, 2> packed_;  // Offsets in scratch.
  WeightProblem problem_;
  int sm_count_;
  bool on_sm90_ = false;
  int64_t scratch_bytes_ = 0;
  std::string name_;
};

}  // namespace

bool has_kernel(const WeightGradient& op, OperandTypes operands) {
  const TensorType& x = *operands[WeightGradient::kX];
  const Shape& dy = operands[WeightGradient::kDy]->shape;
  if (x.dtype == DType::kFloat32) return false;
  if (window_axis(op, x.shape, dy, 0).is_pointwise() && window_axis(op, x.shape, dy, 1).is_pointwise()) return true;
  return op.taps == Size2d{kWindowSide, kWindowSide} && op.dilation == Size2d{1, 1} && op.stride[0] == op.stride[1] &&
         op.stride[0] <= 2;
}

std::unique_ptr<Kernel> prepare(const WeightGradient& op, const KernelSpec& spec, const DeviceInfo& device) {
  return std::make_unique<WeightGradientKernel>(op, spec, device);
}

}  // namespace headrace::cuda
