// An LSTM's recurrence, in float32. A task runs one direction of a few samples through every step, so threads never
// wait for each other. Bound by reading the weight from the cache at each step.
#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/simd/lstm_step.h"
#include "backends/cpu/simd/multiply.h"

namespace headrace::cpu {
namespace {

class LstmKernel final : public OpKernel<Lstm> {
 public:
  using OpKernel::OpKernel;

  int64_t scratch_bytes() const override { return workers_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    workers_.run(tasks_, launch.scratch,
                 [&](int64_t task, float* own) { run(launch, task % directions_, samples_[task / directions_], own); });
  }

 private:
  static constexpr int64_t kMostSamples = 8;
  static constexpr int64_t kRowsAtOnce = 16;  // They stay in the L1 cache from one sample to the next.

  void run(const Launch& launch, int64_t direction, Range samples, float* own) const {
    const auto index = [&](Lstm::Operand which) { return Lstm::operand(direction, which); };
    const auto hidden = [&](int64_t i) { return own + i * floats_per_sample_; };
    const auto cell = [&](int64_t i) { return hidden(i) + padded(size_); };
    const auto sums = [&](int64_t i) { return cell(i) + padded(size_); };
    const auto write = [&](const float* state, int64_t step, int64_t i) {
      const int64_t offset = step * result().strides[0] + (samples.begin + i) * result().strides[1] + direction * size_;
      std::copy_n(state, size_, target(launch).as<float>() + offset);
    };
    std::fill_n(own, samples.size * floats_per_sample_, 0.F);
    for (int64_t i = 0; i < samples.size; ++i) {
      for (const auto& [first, state] : {std::pair{index(Lstm::kHidden), hidden(i)}, {index(Lstm::kCell), cell(i)}}) {
        if (has(first))
          std::copy_n(source(launch, first).as<float>() + (samples.begin + i) * stride(first, 0), size_, state);
      }
    }
    const Matrix weight = matrix(launch, index(Lstm::kWeight));
    const Split rows{weight.rows, kRowsAtOnce};
    for (int64_t done = 0; done < steps_; ++done) {
      // Back and forth, so that a step starts on the part of the weight that the last one left in the L2 cache.
      for (int64_t j = 0; j < rows.count(); ++j) {
        const Range block = rows[done % 2 == 0 ? j : rows.count() - 1 - j];
        for (int64_t i = 0; i < samples.size; ++i)
          multiply_rows(weight.row_block(block), hidden(i), sums(i) + block.begin);
      }
      const int64_t step = direction > 0 || op().reversed ? steps_ - 1 - done : done;
      for (int64_t i = 0; i < samples.size; ++i) {
        const size_t gates = index(Lstm::kGates);
        const Source input = source(launch, gates) + step * stride(gates, 0) + (samples.begin + i) * stride(gates, 1);
        const auto terms = [&](int64_t gate) {
          return GateTerms{
              input + gate * size_, {sums(i) + gate * size_}, source(launch, index(Lstm::kBias)) + gate * size_};
        };
        update_states({terms(op().input_gate), terms(op().forget_gate), terms(op().cell_gate), terms(op().output_gate)},
                      size_, hidden(i), cell(i));
        write(hidden(i), step, i);
      }
    }
    for (int64_t i = 0; i < samples.size; ++i) write(cell(i), steps_, i);
  }

  int64_t steps_ = result().shape[0] - 1;
  int64_t size_ = operand(Lstm::kWeight).shape[1];
  int64_t directions_ = result().shape[2] / size_;
  Split samples_ = Split::evenly(result().shape[1],
                                 std::min(kMostSamples, ceil_div(result().shape[1] * directions_, thread_count())));
  int64_t tasks_ = directions_ * samples_.count();
  int64_t floats_per_sample_ = 6 * padded(size_);
  Workers workers_{tasks_, samples_.step* floats_per_sample_};
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Lstm& op, const KernelSpec& spec) {
  return std::make_unique<LstmKernel>(op, spec);
}

}  // namespace headrace::cpu
