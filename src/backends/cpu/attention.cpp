// Attention with a streamed softmax: a task holds the scores of 64 queries for one block of keys, never more.
// Strided rows of any compute dtype; float32 throughout. Compute-bound: 4 * head size FLOPs and one exponential a
// score.
//
// Everything is transposed so that queries lie along the vectors. Keys and values are then the broadcast side of both
// products and are read where they lie, and a head size such as 40 needs no padding.
#include <limits>

#include "backends/cpu/kernel_factories.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/simd/instructions.h"
#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/simd/pack.h"
#include "backends/cpu/simd/softmax.h"

namespace headrace::cpu {
namespace {

constexpr int64_t kBlockKeys = 96;  // Their scores take 24 KiB, and so stay in the L1 cache.
constexpr float kMasked = -std::numeric_limits<float>::infinity();

class AttentionKernel final : public OpKernel<Attention> {
 public:
  using OpKernel::OpKernel;

  int64_t scratch_bytes() const override { return workers_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    workers_.run(tasks_, launch.scratch, [&](int64_t task, float* own) {
      const int64_t head = task / queries_.count();
      attend(launch, {head / heads_, head % heads_, queries_[task % queries_.count()]}, own);
    });
  }

 private:
  struct Task {
    int64_t batch, head;
    Range queries;
  };

  Matrix head_of(const Launch& launch, size_t index, const Task& task) const {
    return matrix(launch, index, 1, 3, task.batch * stride(index, 0) + task.head * stride(index, 2));
  }

  void attend(const Launch& launch, const Task& task, float* own) const {
    const int64_t head_floats = head_size_ * kPanelColumns;
    float* queries = own;
    const RunningSoftmax state{task.queries.size, head_size_, own + head_floats, own + head_floats + kPanelColumns,
                               own + head_floats + 2 * kPanelColumns};
    float* scores = state.output + head_floats;
    float* spare = scores + kBlockKeys * kPanelColumns;

    pack(head_of(launch, Attention::kQuery, task).row_block(task.queries).transposed(), queries, kPanelColumns);
    execute({.constant = op().scale}, {}, state.output, head_floats);
    execute({Opcode::kMul}, {queries, state.output}, queries, head_floats);
    std::fill_n(state.maxima, kPanelColumns, kMasked);
    std::fill_n(state.totals, kPanelColumns, 0.F);
    std::fill_n(state.output, head_floats, 0.F);

    const Matrix keys = head_of(launch, Attention::kKey, task);
    const Matrix values = head_of(launch, Attention::kValue, task);
    const Split blocks{op().causal ? std::min(keys.rows, task.queries.end()) : keys.rows, kBlockKeys};
    for (int64_t i = 0; i < blocks.count(); ++i) {
      Prefetcher next(values.row_block(blocks[i]));
      multiply({as_floats(keys.row_block(blocks[i]), spare), queries, scores, state.queries}, next);
      if (op().causal) hide_later_keys(task.queries, blocks[i], scores);
      if (has(Attention::kMask)) apply_mask(launch, task, blocks[i], scores, spare);
      weigh_scores(state, scores, blocks[i].size);
      next = Prefetcher(keys.row_block(blocks.after(i)));
      multiply({as_floats(values.row_block(blocks[i]), spare).transposed(), scores, state.output, state.queries, true},
               next);
    }

    divide_by_totals(state);
    pack({{state.output}, state.queries, head_size_, 1, kPanelColumns}, spare, padded(head_size_));
    const Target head = target(launch) + task.batch * result().strides[0] + task.head * result().strides[2];
    for (int64_t i = 0; i < state.queries; ++i) {
      convert({spare + i * padded(head_size_)}, head + (task.queries.begin + i) * result().strides[1], head_size_);
    }
  }

  static void hide_later_keys(Range queries, Range keys, float* scores) {
    for (int64_t key = std::max(keys.begin, queries.begin); key < keys.end(); ++key) {
      std::fill_n(scores + (key - keys.begin) * kPanelColumns, key - queries.begin, kMasked);
    }
  }

  void apply_mask(const Launch& launch, const Task& task, Range keys, float* scores, float* spare) const {
    const int64_t offset = task.batch * stride(Attention::kMask, 0) + task.head * stride(Attention::kMask, 1);
    const Matrix mask = matrix(launch, Attention::kMask, 3, 2, offset).row_block(keys).column_block(task.queries);
    if (mask.data.dtype != DType::kBool) {
      pack(mask, spare, kPanelColumns);
      execute({Opcode::kAdd}, {scores, spare}, scores, keys.size * kPanelColumns);
      return;
    }
    for (int64_t key = 0; key < mask.rows; ++key) {
      const bool* attends = mask.data.as<bool>() + key * mask.row_stride;
      for (int64_t query = 0; query < mask.columns; ++query) {
        if (!attends[query * mask.column_stride]) scores[key * kPanelColumns + query] = kMasked;
      }
    }
  }

  int64_t heads_ = result().shape[2];
  int64_t head_size_ = result().shape[3];
  Split queries_{result().shape[1], kPanelColumns};
  int64_t tasks_ = result().shape[0] * heads_ * queries_.count();
  // The queries, the state and the scores; then room for a block of keys, of values or of the mask, or for the result.
  Workers workers_{tasks_, (2 * head_size_ + 2 + kBlockKeys) * kPanelColumns +
                               kBlockKeys* std::max(padded(head_size_), kPanelColumns)};
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Attention& op, const KernelSpec& spec) {
  return std::make_unique<AttentionKernel>(op, spec);
}

}  // namespace headrace::cpu
