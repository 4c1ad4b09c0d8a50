// Flash attention on Hopper with both products in fp8, which leaves it bound as much by its exponentials as by them.
//
// Each query has a unit of its own, and so have each tile's keys and values (fp8_tiles.cuh). The first two join the
// softmax's scale, and the third joins the factor by which the results are corrected on every tile anyway.
#include "backends/cuda/attention/describe.h"
#include "backends/cuda/attention/fp8_attention.h"
#include "backends/cuda/attention/fp8_tiles.cuh"
#include "backends/cuda/attention/wgmma_seat.cuh"
#include "backends/cuda/fp8/wgmma.cuh"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

// Three warpgroups have too few registers to overlap their own tiles, but overlap one another's. Taking turns slows
// them.
template <class T>
using Fp8Tiling = WgmmaTiling<T, kFp8TileSide, kFp8TileSide, 3, 1, sizeof(Fp8)>;

template <class T>
class Fp8Warpgroup : WarpgroupSeat<Fp8Tiling<T>> {
  using Tiling = Fp8Tiling<T>;
  using Seat = WarpgroupSeat<Tiling>;
  using Seat::arguments_, Seat::rings_, Seat::own_queries, Seat::index_;
  static constexpr int kStepDepth = 32;
  static constexpr int kSteps = kFp8TileSide / kStepDepth;
  // The largest weight is then 256, and those down to 2^-17 of it are kept.
  static constexpr float kWeightUnit = 1.0F / 256;

 public:
  __device__ __forceinline__ Fp8Warpgroup(const WgmmaAttentionArguments& arguments, std::byte* shared, int index)
      : Seat(arguments, shared, index) {}

  __device__ __forceinline__ void run(uint32_t job_index) {
    const int last_tile = (arguments_.keys - 1) / kFp8TileSide;
    const int ragged_keys = arguments_.keys - last_tile * kFp8TileSide;
    const QueryBlock job(arguments_, job_index, Tiling::kRowGroups);
    const float2* all_units = arguments_.units + (job.batch * arguments_.heads + job.head) * (last_tile + 1);
    RunningSoftmax softmax;
    float2 units{1, 1};
    rings_.queries.wait_until_filled();
    round_queries();
#pragma unroll
    for (float& result : results_) result = 0;
    const auto attend = [&](int tile, int keys) {
      const float earlier_unit = units.y;
      units = all_units[tile];
      start_scores();
      finish_scores();
      if (keys < kFp8TileSide) hide_columns(scores_, keys, keys);
      const float2 corrections = absorb(softmax, units.x);
      round_weights();
      correct_results(corrections, earlier_unit * inverse_of_unit(units.y));
      start_values();
      this->finish_values(results_);
    };
    // Apart from the loop, in which the compiler would test every score.
    attend(last_tile, ragged_keys);
#pragma unroll 1
    for (int tile = last_tile - 1; tile >= 0; --tile) attend(tile, kFp8TileSide);
    const float2 normalizers = softmax.normalizers();
    const float unit = units.y * kWeightUnit;
    scale_rows(results_, {normalizers.x * unit, normalizers.y * unit});
    this->store_results(job, results_);
  }

 private:
  // In place: a rounded query fills its row of the first panel.
  __device__ __forceinline__ void round_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x % kWarpgroupThreads / kWarpSize * kWarpQueries + fragment_row(half);
      float values[2 * kSteps][4];
      Peak peak;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int channel = 16 * i + threadIdx.x % 4 * 4;
        const uint32_t address = own_queries() + i / kPanelSteps * Tiling::kQueryPanelBytes +
                                 swizzled<kPanelRowBytes>(row * kPanelRowBytes + channel % kPanelSize * sizeof(T));
        Vector<T, 4> four;
        asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];"
                     : "=r"(four.words[0]), "=r"(four.words[1])
                     : "r"(address)
                     : "memory");
        four.unpack(values[i]);
        for (const float value : values[i]) peak.include(value);
      }
      const float unit = reduce_lanes(peak, 4, [](Peak a, Peak b) { return a | b; }).unit();
      const float inverse = inverse_of_unit(unit);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const float(&x)[4] = values[i];
        const uint32_t address =
            own_queries() + swizzled<kPanelRowBytes>(row * kPanelRowBytes + 16 * i + threadIdx.x % 4 * 4);
        const uint32_t four = pack_fp8(x[0] * inverse, x[1] * inverse, x[2] * inverse, x[3] * inverse);
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(four) : "memory");
      }
      query_factors_[half] = arguments_.log2_scale * unit;
    }
    fence_shared_for_async();
    sync_named_barrier(Seat::kFirstOwnBarrier + index_, kWarpgroupThreads);
  }

  __device__ __forceinline__ float2 absorb(RunningSoftmax& softmax, float key_unit) {
    return softmax.absorb(scores_, {query_factors_[0] * key_unit, query_factors_[1] * key_unit});
  }

  __device__ __forceinline__ void start_scores() {
    const MatrixDescriptor queries = describe_matrix<kPanelRowBytes>(own_queries());
    const MatrixDescriptor keys = describe_matrix<kPanelRowBytes>(rings_.keys.tile());
    rings_.keys.wait_until_filled();
    // The first product ignores the old scores; saying so frees their registers until here.
#pragma unroll
    for (float& score : scores_) asm volatile("" : "=f"(score));
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma<Fp8>(scores_, queries + step * kStepDepth, keys + step * kStepDepth, step > 0);
    commit_wgmma();
  }

  __device__ __forceinline__ void finish_scores() {
    wait_for_wgmma<0>();
    pin_registers(scores_);
    rings_.keys.release();
  }

  // The bits of a float16 that is at most 1, less its sign and rounded to 8, are the same number in kWeightUnit. With
  // the hardware's conversion, which has half the rate, the kernel takes 7% longer.
  __device__ __forceinline__ void round_weights() {
    const auto in_upper_bytes = [&](int first) {
      return pack_pair<__half>(scores_[first], scores_[first + 1]) * 2 + 0x00800080U;
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = 16 * step + i / 2 * 8 + i % 2 * 2;
        weights_[step][i] = __byte_perm(in_upper_bytes(first), in_upper_bytes(first + 4), 0x7531);
      }
      pin_registers(weights_[step]);
    }
  }

  __device__ __forceinline__ void start_values() {
    const MatrixDescriptor values = describe_matrix<kPanelRowBytes>(rings_.values.tile());
    rings_.values.wait_until_filled();
    pin_registers(results_);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) wgmma<Fp8>(results_, weights_[step], values + step * kStepDepth);
    commit_wgmma();
  }

  // Peaks soon stop rising, and most tiles have the same unit.
  __device__ __forceinline__ void correct_results(float2 corrections, float change_of_unit) {
    const float2 factors{corrections.x * change_of_unit, corrections.y * change_of_unit};
    if (!__all_sync(kWholeWarp, factors.x == 1 && factors.y == 1)) scale_rows(results_, factors);
  }

  uint32_t weights_[kSteps][4];
  float query_factors_[2];
  float scores_[kFp8TileSide / 2], results_[kFp8TileSide / 2];
};

int64_t count_tiles(const AttentionProblem& problem) {
  return problem.batch * problem.heads * ceil_div(problem.keys, kFp8TileSide);
}

template <class T>
void launch_fp8_attention(const AttentionProblem& problem, void* scratch, const DeviceInfo& device,
                          cudaStream_t stream) {
  const int64_t tiles = count_tiles(problem);
  auto* bytes = static_cast<Fp8*>(scratch);
  const Fp8Tiles rounded{bytes, bytes + tiles * kFp8TileBytes,
                         reinterpret_cast<float2*>(bytes + 2 * tiles * kFp8TileBytes)};
  launch_kernel(round_tiles<T>, dim3(2 * tiles), kTeamBlockThreads, 0, stream, problem, rounded);
  const auto map_of = [&](const Fp8* data) {
    const int64_t rows = round_up(problem.keys, kFp8TileSide);
    return make_tensor_map(DType::kFloat8E4M3, data,
                           {{kFp8TileSide, 1, kFp8TileSide},
                            {rows, kFp8TileSide, kFp8TileSide},
                            {problem.heads, rows * kFp8TileSide},
                            {problem.batch, problem.heads * rows * kFp8TileSide}},
                           kPanelRowBytes);
  };
  WgmmaAttentionArguments arguments{};
  arguments.key = map_of(rounded.keys);
  arguments.value = map_of(rounded.values);
  arguments.jobs = whole_jobs(problem.batch * problem.heads, problem.queries, Fp8Tiling<T>::kRowGroups);
  arguments.units = rounded.units;
  launch_warpgroups<Fp8Tiling<T>, Fp8Warpgroup<T>>(problem, arguments, device, stream);
}

}  // namespace

std::unique_ptr<Kernel> try_fp8_attention(const Attention& op, const KernelSpec& spec, const DeviceInfo& device) {
  constexpr int kNextSmallerHead = 80;
  if (!op.allow_fp8 || !device.hopper) return nullptr;
  const AttentionProblem unbound = describe_attention(op, spec, spec.result);
  if (!is_plain(unbound, spec) || unbound.head_size <= kNextSmallerHead || unbound.head_size > kFp8TileSide)
    return nullptr;
  const auto attend = dispatch_half(spec.result.dtype, []<class T>(T) { return &launch_fp8_attention<T>; });
  return make_kernel(
      "attention_fp8_wgmma_192x128x128",
      [=](const Launch& launch) {
        AttentionProblem problem = unbound;
        bind_operands(problem, launch);
        problem.result.data = launch.result;
        attend(problem, launch.scratch, device, stream_of(launch.queue));
      },
      count_tiles(unbound) * (2 * kFp8TileBytes + sizeof(float2)));
}

}  // namespace headrace::cuda
