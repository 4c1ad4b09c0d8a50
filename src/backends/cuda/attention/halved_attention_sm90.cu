// A wide float32 head fits in no SM beside its keys, so the scores go through device memory, a block at a time, between
// two of Hopper's float16 products (halves.cuh). A score costs 12 * head size FLOPs and moves about 24 bytes.
//
// The keys are cut into chunks, each with a softmax and a second product of its own, which a last kernel merges. That
// lets the softmax read each score once, and keeps short the sums that the tensor cores truncate.
#include <array>
#include <utility>

#include "backends/cuda/attention/describe.h"
#include "backends/cuda/attention/halved_attention.h"
#include "backends/cuda/attention/halves.cuh"
#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/products/schedule.h"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

constexpr int kLanes = kVectorLanes<float>;
constexpr int kStepDepth = TileShape{}.step_bytes / sizeof(__half);
constexpr int kMostChunkKeys = kTeamBlockThreads * kLanes;
// The queries and the keys whose scores are in memory at one time. With these each product is several waves of tiles.
constexpr int64_t kBlockQueries = 1024, kMostSpanKeys = 16384;

// Some tokens of one head.
struct Tokens {
  float* first;
  int64_t stride;
  int count, size;

  // Zeros past the last token and the head's end.
  __device__ __forceinline__ void load(int64_t token, int channel, float (&to)[kLanes]) const {
    (token < count && channel < size ? Vector<float>::load(first + token * stride + channel) : Vector<float>{})
        .unpack(to);
  }
};

// Of one span of keys.
struct Chunks {
  int count, keys;  // All have as many keys, those that pad the last included.
  int padded_size;  // Of the head.

  constexpr int64_t padded_keys() const { return int64_t{count} * keys; }
};

struct HalvedRows {
  __half* halves;
  float* units;
};

struct ChunkSoftmax {
  float peak, total;
};

__device__ __forceinline__ float larger(float a, float b) { return fmaxf(a, b); }

// A warp for each of `rows` queries or keys.
template <Side kSide>
__global__ void halve_rows(Tokens from, int64_t rows, int padded_size, HalvedRows to) {
  constexpr int kVectors = Attention::kMaxHeadSize / kLanes / kWarpSize;
  const Team warp(kWarpSize);
  const auto channel = [&](int i) { return (i * kWarpSize + warp.member()) * kLanes; };
  begin_kernel();
  if (warp.number() >= rows) return;
  float values[kVectors][kLanes], peak = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    from.load(warp.number(), channel(i), values[i]);
    for (const float value : values[i]) peak = fmaxf(peak, finite_magnitude(value));
  }
  const float unit = unit_for_halves(reduce_lanes(peak, kWarpSize, larger)), inverse = 1 / unit;
  __half* const row = to.halves + warp.number() * kHalvedRuns * padded_size;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    transform(values[i], [&](float value) { return value * inverse; });
    if (channel(i) < padded_size) store_halves<kSide>(row + channel(i), padded_size, values[i]);
  }
  if (warp.member() == 0) to.units[warp.number()] = unit;
}

// Turns the values into a row for each channel, with a unit for each chunk of it. A block takes a few channels of one
// chunk, and a thread a square of them.
__global__ void __launch_bounds__(kTeamBlockThreads) halve_values(Tokens from, Chunks chunks, HalvedRows to) {
  const int row_vectors = chunks.padded_size / kLanes;
  const int64_t chunk = blockIdx.x / row_vectors;
  const int first_channel = blockIdx.x % row_vectors * kLanes, key = threadIdx.x * kLanes;
  begin_kernel();
  float square[kLanes][kLanes] = {};
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (key < chunks.keys) from.load(chunk * chunks.keys + key + i, first_channel, square[i]);
  }
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t channel = first_channel + lane;
    float values[kLanes], peak = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) peak = fmaxf(peak, finite_magnitude(values[i] = square[i][lane]));
    const float unit = unit_for_halves(Team(kTeamBlockThreads).reduce(peak, larger)), inverse = 1 / unit;
    transform(values, [&](float value) { return value * inverse; });
    __half* const runs = to.halves + (channel * chunks.count + chunk) * kHalvedRuns * chunks.keys;
    if (key < chunks.keys) store_halves<Side::kRight>(runs + key, chunks.keys, values);
    if (key == 0) to.units[chunk * chunks.padded_size + channel] = unit;
  }
}

struct Scores {
  const float* sums;  // [queries, padded keys], in the units of both.
  const float *query_units, *key_units;
  int queries, keys;
  float log2_scale;
};

// A warp for each chunk of each query.
__global__ void weigh_chunks(Scores scores, Chunks chunks, __half* weights, ChunkSoftmax* softmaxes) {
  constexpr int kVectors = kMostChunkKeys / kLanes / kWarpSize;
  constexpr float kPeakWeight = 1 << kHalvedPeakExponent;
  const Team warp(kWarpSize);
  const auto number = static_cast<uint32_t>(warp.number());
  const int query = number / chunks.count, first_key = number % chunks.count * chunks.keys;
  const auto place = [&](int i) { return (i * kWarpSize + warp.member()) * kLanes; };
  begin_kernel();
  if (query >= scores.queries) return;
  const float query_unit = scores.query_units[query];
  float values[kVectors][kLanes], peak = -INFINITY;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const int at = min(place(i), chunks.keys - kLanes);
    float key_units[kLanes];
    load_floats(scores.sums + warp.number() * chunks.keys + at, values[i]);
    load_floats(scores.key_units + first_key + at, key_units);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const bool exists = place(i) + lane < min(chunks.keys, scores.keys - first_key);
      values[i][lane] = exists ? values[i][lane] * (key_units[lane] * query_unit) : -INFINITY;
      peak = fmaxf(peak, values[i][lane]);
    }
  }
  peak = reduce_lanes(peak, kWarpSize, larger);
  const float base = peak == -INFINITY ? 0.0F : peak;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    transform(values[i], [&](float score) { return kPeakWeight * power_of_two((score - base) * scores.log2_scale); });
    for (const float weight : values[i]) total += weight;
    __half* const runs = weights + warp.number() * kHalvedRuns * chunks.keys;
    if (place(i) < chunks.keys) store_halves<Side::kLeft>(runs + place(i), chunks.keys, values[i]);
  }
  total = reduce_lanes(total, kWarpSize, Plus{});
  if (warp.member() == 0) softmaxes[number] = {peak, total};
}

struct ChunkResults {
  const float *sums, *units;      // [chunks, queries, padded size] and [chunks, padded size]
  const ChunkSoftmax* softmaxes;  // [queries, chunks]
  // For each query, over the spans before this one, if there are any, and over those and this one.
  const ChunkSoftmax* earlier;
  ChunkSoftmax* merged;
};

// A thread for each vector of the result, which holds that of the earlier spans.
__global__ void merge_chunks(ChunkResults from, Chunks chunks, float log2_scale, Tokens to) {
  const auto number = static_cast<int>(thread_number());
  const int query = number / (to.size / kLanes), channel = number % (to.size / kLanes) * kLanes;
  begin_kernel();
  if (query >= to.count) return;
  const ChunkSoftmax* const softmaxes = from.softmaxes + query * chunks.count;
  const ChunkSoftmax earlier = from.earlier ? from.earlier[query] : ChunkSoftmax{-INFINITY, 0};
  float peak = earlier.peak;
  for (int chunk = 0; chunk < chunks.count; ++chunk) peak = fmaxf(peak, softmaxes[chunk].peak);
  const float base = peak == -INFINITY ? 0.0F : peak;
  const auto share = [&](const ChunkSoftmax& softmax) { return power_of_two((softmax.peak - base) * log2_scale); };
  float total = share(earlier) * earlier.total;
  for (int chunk = 0; chunk < chunks.count; ++chunk) total += share(softmaxes[chunk]) * softmaxes[chunk].total;
  if (channel == 0) from.merged[query] = {peak, total};

  const float normalizer = total == 0 ? 0.0F : 1 / total;
  float results[kLanes] = {};
  if (from.earlier) to.load(query, channel, results);
  transform(results, [&](float result) { return result * (share(earlier) * earlier.total * normalizer); });
#pragma unroll 4
  for (int chunk = 0; chunk < chunks.count; ++chunk) {
    float sums[kLanes], units[kLanes];
    load_floats(from.sums + (chunk * to.count + query) * chunks.padded_size + channel, sums);
    load_floats(from.units + chunk * chunks.padded_size + channel, units);
    const float factor = share(softmaxes[chunk]) * normalizer;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) results[lane] += sums[lane] * factor * units[lane];
  }
  store_floats(to.first + query * to.stride + channel, results);
}

class HalvedAttentionKernel final : public Kernel {
 public:
  HalvedAttentionKernel(const AttentionProblem& problem, int sm_count) : problem_(problem), sm_count_(sm_count) {
    // A span is no longer than the queries, so that thin strips of a split need little scratch.
    const int64_t longest = std::min(problem.queries, kMostSpanKeys);
    const int64_t span_keys = ceil_div(problem.keys, ceil_div(problem.keys, longest));
    const int64_t count = ceil_div(span_keys, kMostChunkKeys);
    chunks_ = {static_cast<int>(count), static_cast<int>(round_up(ceil_div(span_keys, count), kStepDepth)),
               static_cast<int>(round_up(problem.head_size, kStepDepth))};
  }

  std::string_view name() const override { return "attention_halved"; }
  int64_t scratch_bytes() const override { return lay_out(nullptr).bytes; }

  void launch(const Launch& launch) const override {
    AttentionProblem problem = problem_;
    bind_operands(problem, launch);
    problem.result.data = launch.result;
    const Scratch scratch = lay_out(launch.scratch);
    for (int64_t head = 0; head < problem.batch * problem.heads; ++head) {
      attend(problem, head / problem.heads, head % problem.heads, scratch, launch.queue);
    }
  }

 private:
  struct Scratch {
    HalvedRows queries, keys, values;
    float* sums;  // Of each product in turn.
    __half* weights;
    ChunkSoftmax* softmaxes;
    std::array<ChunkSoftmax*, 2> merged;  // The spans take them in turn.
    int64_t bytes;
  };

  Scratch lay_out(void* start) const {
    int64_t bytes = 0;
    const auto take = [&]<class T>(T, int64_t count) {
      const int64_t offset = std::exchange(bytes, bytes + round_up(count * sizeof(T), kBufferAlignmentBytes));
      return start ? reinterpret_cast<T*>(static_cast<std::byte*>(start) + offset) : nullptr;
    };
    const int64_t keys = chunks_.padded_keys(), size = chunks_.padded_size;
    const auto halved = [&](int64_t rows, int64_t units) {
      return HalvedRows{take(__half{}, kHalvedRuns * rows * size), take(float{}, units)};
    };
    return {halved(kBlockQueries, kBlockQueries),
            halved(keys, keys),
            halved(keys, chunks_.count * size),
            take(float{}, kBlockQueries * std::max(keys, chunks_.count * size)),
            take(__half{}, kHalvedRuns * kBlockQueries * keys),
            take(ChunkSoftmax{}, kBlockQueries * chunks_.count),
            {take(ChunkSoftmax{}, problem_.queries), take(ChunkSoftmax{}, problem_.queries)},
            bytes};
  }

  void attend(const AttentionProblem& problem, int64_t batch, int64_t head, const Scratch& scratch, Queue queue) const {
    const auto tokens = [&](const HeadTensor& tensor, int64_t first, int64_t count) {
      const int64_t offset = batch * tensor.batch_stride + head * tensor.head_stride + first * tensor.token_stride;
      return Tokens{static_cast<float*>(tensor.data) + offset, tensor.token_stride, static_cast<int>(count),
                    problem.head_size};
    };
    const int64_t span_keys = chunks_.padded_keys();
    for (int64_t span = 0; span * span_keys < problem.keys; ++span) {
      const int64_t first_key = span * span_keys, keys = std::min(span_keys, problem.keys - first_key);
      launch_teams(halve_rows<Side::kRight>, span_keys, kWarpSize, queue, tokens(problem.key, first_key, keys),
                   span_keys, chunks_.padded_size, scratch.keys);
      launch_teams(halve_values, chunks_.count * chunks_.padded_size / kLanes, kTeamBlockThreads, queue,
                   tokens(problem.value, first_key, keys), chunks_, scratch.values);
      for (int64_t first = 0; first < problem.queries; first += kBlockQueries) {
        const int64_t count = std::min(kBlockQueries, problem.queries - first);
        attend_to_chunks(tokens(problem.query, first, count), static_cast<int>(keys), scratch, queue);
        const ChunkResults results{scratch.sums, scratch.values.units, scratch.softmaxes,
                                   span > 0 ? scratch.merged.at((span - 1) % 2) + first : nullptr,
                                   scratch.merged.at(span % 2) + first};
        launch_teams(merge_chunks, count * problem.head_size / kLanes, 1, queue, results, chunks_, problem.log2_scale,
                     tokens(problem.result, first, count));
      }
    }
  }

  void attend_to_chunks(const Tokens& queries, int keys, const Scratch& scratch, Queue queue) const {
    const int64_t rows = queries.count, size = chunks_.padded_size;
    launch_teams(halve_rows<Side::kLeft>, rows, kWarpSize, queue, queries, rows, chunks_.padded_size, scratch.queries);
    multiply(scratch.queries.halves, rows, scratch.keys.halves, chunks_.padded_keys(), size,
             /*splits=*/1, scratch.sums, queue);
    const Scores scores{scratch.sums, scratch.queries.units, scratch.keys.units, queries.count,
                        keys,         problem_.log2_scale};
    launch_teams(weigh_chunks, rows * chunks_.count, kWarpSize, queue, scores, chunks_, scratch.weights,
                 scratch.softmaxes);
    multiply(scratch.weights, rows, scratch.values.halves, size, chunks_.padded_keys(), chunks_.count, scratch.sums,
             queue);
  }

  // Leaves [splits, rows, columns] in `sums`.
  void multiply(const __half* left, int64_t rows, const __half* right, int64_t columns, int64_t depth, int splits,
                float* sums, Queue queue) const {
    // The sums are shallow, so one warpgroup stores its own while the other multiplies.
    const Schedule schedule{.shape = {.columns = 128, .alternates = true}, .splits = splits, .paired = true};
    depth *= kHalvedRuns;
    Product product{.dtype = DType::kFloat16,
                    .part_count = 1,
                    .rows = rows,
                    .channels = depth,
                    .width = {.input = rows, .output = rows},
                    .x_strides = {.x = depth},
                    .x = left,
                    .partials = sums,
                    .partial_columns = columns,
                    .parts = {{.weight = right, .weight_stride = depth, .columns = columns}}};
    apply_schedule(schedule, product);
    launch_multiply_sm90(product, schedule.shape, schedule.paired, sm_count_, stream_of(queue));
  }

  AttentionProblem problem_;
  int sm_count_;
  Chunks chunks_;
};

}  // namespace

std::unique_ptr<Kernel> try_halved_attention(const Attention& op, const KernelSpec& spec, const DeviceInfo& device) {
  // Narrower heads are bound by the scores' bytes, and fewer tokens leave most SMs idle.
  constexpr int kLeastHeadSize = 161;
  constexpr int64_t kLeastTokens = 2048;
  if (!device.hopper || spec.result.dtype != DType::kFloat32) return nullptr;
  const AttentionProblem problem = describe_attention(op, spec, spec.result);
  if (!is_plain_in_any_type(problem, spec) || problem.head_size < kLeastHeadSize) return nullptr;
  if (std::min(problem.queries, problem.keys) < kLeastTokens) return nullptr;
  return std::make_unique<HalvedAttentionKernel>(problem, device.sm_count);
}

}  // namespace headrace::cuda
