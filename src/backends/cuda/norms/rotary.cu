// Turns the pairs of 16-bit queries or keys, after their RMS norm if they have one, in float32. A team holds one token
// in registers, so there is one read and one write of each element: bound by memory. All of a thread's vectors lie at
// the same place in their heads, so it reads the tables once.
#include <bit>

#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/norms/norm_tensors.cuh"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

constexpr int kLanes = 8;
// 24 heads then fill a team exactly.
constexpr int kVectorsInThread = 6;
constexpr int kLeastBlockThreads = 128;

// In elements.
struct TokenStrides {
  int64_t batch, token, head;

  static TokenStrides of(const Layout& layout) {
    return {layout.shape[0] > 1 ? layout.strides[0] : 0, layout.strides[1], layout.strides[2]};
  }
};

struct Problem {
  int64_t all_tokens;
  Divisor tokens;
  int heads, head_threads, norm_heads;
  float epsilon;
  TokenStrides x, own, other, result;
};

template <class T>
struct Tensors {
  const T *x, *weight;
  const float *own, *other;
  T* result;
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kTeamBlockThreads, 3) rotary(Problem problem, int team_size, Tensors<T> tensors) {
  const Team team(team_size);
  // Teams past the last token repeat it, for the block's barriers, and store nothing.
  int64_t batch = min(team.number(), problem.all_tokens - 1);
  const int64_t token = problem.tokens.divide(batch);
  const int head_size = problem.head_threads * kLanes;
  const int channel = team.member() % problem.head_threads * kLanes;
  const auto place = [&](const TokenStrides& strides) {
    return batch * strides.batch + token * strides.token + channel;
  };
  const int first_head = team.member() / problem.head_threads, head_step = team_size / problem.head_threads;
  const auto for_each_head = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kVectorsInThread; ++i) {
      if (first_head + i * head_step < problem.heads) visit(i, first_head + i * head_step);
    }
  };
  begin_kernel();

  Vector<T> packed[kVectorsInThread] = {};
  for_each_head([&](int i, int head) {
    const T* address = tensors.x + place(problem.x) + head * problem.x.head;
    if constexpr (kAligned) {
      packed[i] = Vector<T>::load(address);
    } else {
      float values[kLanes];
      load_run<false>(address, values);
      packed[i] = Vector<T>::pack(values);
    }
  });
  float own[kLanes], other[kLanes];
  load_run<kAligned>(tensors.own + place(problem.own), own);
  load_run<kAligned>(tensors.other + place(problem.other), other);

  float squares[kVectorsInThread], total = 0;
#pragma unroll
  for (int i = 0; i < kVectorsInThread; ++i) {
    float values[kLanes];
    packed[i].unpack(values);
    squares[i] = 0;
    for (const float value : values) squares[i] = fmaf(value, value, squares[i]);
    total += squares[i];
    if (problem.norm_heads == 1) squares[i] = reduce_lanes(squares[i], problem.head_threads, Plus{});
  }
  if (problem.norm_heads > 1) total = team.sum(total);
  if (team.number() >= problem.all_tokens) return;

  const float share = 1 / static_cast<float>(max(problem.norm_heads, 1) * head_size);
  for_each_head([&](int i, int head) {
    float values[kLanes], turned[kLanes];
    packed[i].unpack(values);
    if (tensors.weight != nullptr) {
      float weights[kLanes];
      load_run<kAligned>(tensors.weight + (problem.norm_heads > 1 ? head * head_size : 0) + channel, weights);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values[lane] *= weights[lane];
    }
    const float variance = (problem.norm_heads > 1 ? total : squares[i]) * share;
    const float scale = problem.norm_heads > 0 ? rsqrtf(variance + problem.epsilon) : 1;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      turned[lane] = scale * fmaf(values[lane], own[lane], values[lane ^ 1] * other[lane]);
    }
    store_run<kAligned>(tensors.result + place(problem.result) + head * problem.result.head, turned);
  });
}

}  // namespace

bool has_kernel(const Rotary& /*op*/, OperandTypes operands) {
  const TensorType& x = *operands[Rotary::kX];
  const int64_t size = x.shape[3];
  return size_bytes(x.dtype) == 2 && std::has_single_bit(static_cast<uint64_t>(size)) && size >= kLanes &&
         size <= kWarpSize * kLanes && x.shape[2] * size <= kVectorsInThread * kTeamBlockThreads * kLanes;
}

std::unique_ptr<Kernel> prepare(const Rotary& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const Layout& x = *spec.operands[Rotary::kX];
  const Problem problem{.all_tokens = x.shape[0] * x.shape[1],
                        .tokens = Divisor(x.shape[1]),
                        .heads = static_cast<int>(x.shape[2]),
                        .head_threads = static_cast<int>(x.shape[3] / kLanes),
                        .norm_heads = static_cast<int>(op.norm_heads),
                        .epsilon = op.epsilon,
                        .x = TokenStrides::of(x),
                        .own = TokenStrides::of(*spec.operands[Rotary::kOwn]),
                        .other = TokenStrides::of(*spec.operands[Rotary::kOther]),
                        .result = TokenStrides::of(spec.result)};
  const int team_size = problem.head_threads * team_size_for(problem.heads, kVectorsInThread);
  const int threads = std::max(team_size, kLeastBlockThreads);
  const bool aligned = all_have_vector_rows(spec);
  return dispatch_half(x.dtype, [&]<class T>(T) {
    const auto kernel = aligned ? rotary<T, true> : rotary<T, false>;
    return make_kernel(aligned ? "rotary_vectors" : "rotary_elements", [=](const Launch& launch) {
      const Tensors<T> tensors{.x = static_cast<const T*>(launch.operands[Rotary::kX]),
                               .weight = static_cast<const T*>(launch.operands[Rotary::kWeight]),
                               .own = static_cast<const float*>(launch.operands[Rotary::kOwn]),
                               .other = static_cast<const float*>(launch.operands[Rotary::kOther]),
                               .result = static_cast<T*>(launch.result)};
      launch_kernel(kernel, blocks_for(problem.all_tokens * team_size, threads), threads, 0, stream_of(launch.queue),
                    problem, team_size, tensors);
    });
  });
}

}  // namespace headrace::cuda
